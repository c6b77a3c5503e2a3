"""A small site, and the faults that it must survive. The tests play each once, and `benchmarks.chaos` many times."""
