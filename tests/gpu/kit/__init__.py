"""The GPU kit: one archive that runs the GPU tests on a machine with no network."""
