"""Stallwatch names the rank that stalls a distributed PyTorch job.

This file runs inside every training process: it must import nothing.
"""

__version__ = "0.1.0"
