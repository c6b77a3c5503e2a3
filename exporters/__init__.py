"""One process per node: reads the ranks' rings, serves /metrics and reports to the detector. Private."""
