"""Seeded 3D-parallel GPU jobs, as their nodes would report them. Nothing here imports the detector."""
