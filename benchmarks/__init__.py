"""Measurements. docs/performance.md holds the current figures."""
