"""Asks nvidia-smi, against which the tests check Stallwatch's readings."""

import subprocess


def query(*fields):
    """Return the text of these fields, by GPU UUID. Raises OSError or SubprocessError."""
    command = ["nvidia-smi", f"--query-gpu={','.join(('uuid', *fields))}", "--format=csv,noheader,nounits"]
    rows = (line.split(", ") for line in subprocess.check_output(command, text=True, timeout=30).splitlines())
    return {uuid: dict(zip(fields, values, strict=True)) for uuid, *values in rows}
