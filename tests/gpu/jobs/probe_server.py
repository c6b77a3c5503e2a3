"""Runs probes, each in a new process, so that a broken capture or a sticky error reaches no other.

A line of input is `{"probe": "streams.queue_depth", "arguments": [], "environment": {}, "answer": FILE}`.
The processes are forks of this one, which imports torch once and never uses CUDA.
"""

import importlib
import json
import os
import signal
import sys
import traceback
from pathlib import Path

import torch  # noqa: F401

PATIENCE_SECONDS = 40


def probe(request):
    signal.alarm(PATIENCE_SECONDS)
    os.environ.update(request["environment"])
    module, function = request["probe"].split(".")
    try:
        return {"found": getattr(importlib.import_module(f"probes.{module}"), function)(*request["arguments"])}
    except Exception:
        return {"error": traceback.format_exc()}


for line in sys.stdin:
    request = json.loads(line)
    draft = Path(request["answer"] + ".draft")
    if not (child := os.fork()):
        draft.write_text(json.dumps(probe(request)))
        os._exit(0)  # torch cannot tidy up after a sticky error
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        draft.write_text(json.dumps({"error": f"the probe ended with status {status}"}))
    draft.replace(request["answer"])
