"""`stallwatch run` puts this folder on the job's PYTHONPATH, for the `sitecustomize` in it."""
