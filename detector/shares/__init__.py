"""Reduces a detector's share of the nodes to summaries for the leader. It reads no clock and does no I/O."""
