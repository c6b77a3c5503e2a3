"""Spreads small jobs over the detectors on a bus. Each job's owner analyses it, and the leader keeps its incidents."""
