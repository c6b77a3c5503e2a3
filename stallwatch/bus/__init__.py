"""Requests and responses over NATS, between exporters and detectors. Only `connection.py` needs the extra `bus`."""
