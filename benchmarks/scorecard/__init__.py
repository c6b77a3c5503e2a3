"""How often the detector is right about simulated jobs, beside three plain methods."""
