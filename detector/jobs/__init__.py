"""What a detector does for each job that it owns, and what it shows of one."""
