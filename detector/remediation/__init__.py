"""Acts on verdicts: cordon, save, verify, stop, relaunch, confirm. docs/eviction.md explains it."""
