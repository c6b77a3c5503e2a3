"""Lets several detectors share one fleet over NATS. It needs the extra `bus`."""
