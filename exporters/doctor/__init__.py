"""`stallwatch doctor`: one look at a node before a job."""
