"""The join: what the devices assert, set beside what the ranks do. docs/hardware.md explains it."""
