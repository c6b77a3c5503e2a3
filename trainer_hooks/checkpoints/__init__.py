"""Saving and resuming, at intervals and on request. docs/checkpoints.md explains it."""
