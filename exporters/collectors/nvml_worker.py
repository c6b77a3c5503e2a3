"""The child process that calls NVML, since a call can block for ever and cannot be interrupted.

Each line of input asks for one round: `{"only": [3]}` or `{"skip": [3]}`. The answer is JSON lines that end in `done`,
or one `busy` line if the last round still goes on. That tells a stuck call from a process that gets no CPU.
"""

import ctypes
import json
import os
import queue
import signal
import sys
import threading
from typing import Any

import pynvml as nvml

from .nvml_queries import Calls, Gpu, NoAnswer

_XID_EVENT = 0x8
_MAX_GPUS = 64
_MAX_EVENTS = 64


class Worker:
    def __init__(self) -> None:
        self.requests: queue.SimpleQueue[dict[str, list[int]]] = queue.SimpleQueue()
        self.is_busy = False
        self._calls = Calls()
        self._inside: int | None = None
        self._gpus: list[Gpu] = []
        self._events: Any = None
        self._hears_xids: dict[int, bool] = {}
        self._output = os.fdopen(os.dup(1), "w")
        self._output_lock = threading.Lock()
        os.dup2(2, 1)  # whatever the library prints must not pass for an answer

    def say(self, **message: Any) -> None:
        with self._output_lock:
            self._output.write(json.dumps(message) + "\n")
            self._output.flush()

    def say_busy(self) -> None:
        inside = self._inside
        identity = None if inside is None else dict(self._gpus[inside].identity)
        self.say(busy=self._calls.current, inside=inside, identity=identity)

    def run(self) -> None:
        try:
            request = self.requests.get()
            self._start()
            while True:
                self._round(request)
                request = self.requests.get()
        except (nvml.NVMLError, NoAnswer) as error:
            code = error.code if isinstance(error, NoAnswer) else error.value
            self.say(failed=code, reason=nvml.NVMLError._errcode_to_string.get(code, f"error {code}"))
        except BrokenPipeError:
            pass
        except Exception as error:
            self.say(failed=0, reason=f"{type(error).__name__}: {error}")
        os._exit(0)

    def _start(self) -> None:
        self._calls.must("nvmlInit")
        count = min(self._calls.must("nvmlDeviceGetCount"), _MAX_GPUS)
        driver = self._calls.ask("nvmlSystemGetDriverVersion") or ""
        self._gpus = [Gpu(self._calls, index, driver) for index in range(count)]
        self._events = self._calls.ask("nvmlEventSetCreate")

    def _round(self, request: dict[str, list[int]]) -> None:
        for index, gpu in enumerate(self._gpus):
            if index in request.get("only", [index]) and index not in request.get("skip", []):
                self._inside = index
                reading = gpu.read()
                if index not in self._hears_xids and "error" not in reading:
                    self._hears_xids[index] = self._listen(gpu)
                self.say(gpu=reading)
        self._inside = None
        self._drain_events()
        self.is_busy = False
        self.say(done=len(self._gpus), hears_xids=all(self._hears_xids.values()))

    def _listen(self, gpu: Gpu) -> bool:
        try:
            self._calls.must("nvmlDeviceRegisterEvents", gpu.handle, _XID_EVENT, self._events)
        except nvml.NVMLError:
            return False
        return self._events is not None

    def _drain_events(self) -> None:
        indices = {_address(gpu.handle): index for index, gpu in enumerate(self._gpus) if gpu.handle}
        for _ in range(_MAX_EVENTS if self._events else 0):
            try:
                event = self._calls.must("nvmlEventSetWait", self._events, 0)
            except nvml.NVMLError:
                return  # a time-out, when there is none; a lost GPU shows in its reading
            index = indices.get(_address(event.device))
            if event.eventType & _XID_EVENT and index is not None:
                self.say(xid=event.eventData, inside=index)


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the end of its input ends it
    worker = Worker()
    threading.Thread(target=worker.run, daemon=True).start()
    try:
        for line in sys.stdin:
            if worker.is_busy:
                worker.say_busy()
            else:
                worker.is_busy = True
                worker.requests.put(json.loads(line))
    finally:
        os._exit(0)
