"""`run` and `demo`: start the other parts as child processes and supervise the job. Private."""
