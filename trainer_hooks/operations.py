"""Operations under way, and the ways to find one again from what the job waits on."""

import weakref
from collections.abc import Sequence
from itertools import chain, islice
from typing import Any

import torch.distributed as dist

_MAX_HELD = 256
_MAX_BY_TENSOR = 4096


Fields = tuple[int, int, int, int, int, int]
"""Channel, seq, op, size, dtype and site."""


class Operation:
    """`Recorder.issue` fills it in. One is made for every collective, and an `__init__` would show in the cost."""

    __slots__ = ("fields", "finished", "flags", "group", "has_handle", "in_call", "packed", "thread")

    flags: int
    fields: Fields
    packed: bytes  # the fields, as its records hold them
    thread: int  # that issued it
    finished: bool
    in_call: bool  # synchronous: its wait follows at once, so the call and the wait count as one
    has_handle: Any  # a weak reference to the Work
    group: Any  # only for a receive from any source


class Outstanding:
    def __init__(self) -> None:
        # pybind hands out the same Python object only while one exists, so the newest Work of each thread
        # is held until the job has had the chance to take it.
        self._newest: dict[int, tuple[Any, list[Operation]]] = {}  # by the Work's id
        self._by_work: weakref.WeakKeyDictionary[Any, list[Operation]] = weakref.WeakKeyDictionary()
        self._by_tensor: dict[int, Operation] = {}
        self.polled: dict[Operation, Any] = {}  # oldest first. Bounded, because a Work keeps its tensors alive

    def add(self, work: Any, operations: list[Operation], outputs: Sequence[Any] | None, poll: bool) -> None:
        """`outputs` is given for a lone collective, whose Work the job may never wait on. Only that can be polled."""
        operation = operations[0]
        if self._newest:
            self.let_go(operation.thread)
        self._newest[id(work)] = (work, operations)
        if outputs is None:
            return
        if len(self._by_tensor) >= _MAX_BY_TENSOR:
            self._by_tensor = {key: op for key, op in list(self._by_tensor.items())[-64:] if not op.finished}
        for output in outputs:
            self._by_tensor[output.data_ptr()] = operation
        if poll:
            if len(self.polled) >= _MAX_HELD:
                for oldest in self._oldest(1):
                    self.polled.pop(oldest, None)
            self.polled[operation] = work

    def let_go(self, thread: int | None) -> None:
        for key, (work, operations) in self._newest.copy().items():
            if thread in (None, operations[0].thread):
                if not operations[0].finished:
                    self._by_work[work] = operations
                    for operation in operations:
                        operation.has_handle = weakref.ref(work)
                self._newest.pop(key, None)

    def let_go_of_all(self) -> None:
        self.let_go(None)

    def of_work(self, work: Any, thread: int) -> list[Operation] | None:
        newest = self._newest.pop(id(work), None)
        if newest is None:
            return self._by_work.pop(work, None)
        operations = newest[1]
        if operations[0].thread != thread:
            self._newest[id(work)] = newest  # the thread that issued it may wait for it too
        return operations

    def of_output(self, address: int) -> Operation | None:
        return self._by_tensor.pop(address, None)

    def take_finished(self, all_of_them: bool) -> list[Operation]:
        """Those that ended without a wait that we saw. Unless `all_of_them`, looks at the oldest only."""
        finished = []
        for operation in self._oldest(None if all_of_them else 1):
            work = self.polled.get(operation)
            if work is not None and work.is_completed() and self.polled.pop(operation, None) is not None:
                finished.append(operation)
        return finished

    def take_if_result_is_out(self, operation: Operation) -> bool:
        """Gloo completes its future, which ends DDP's wait, a moment before it marks the Work as done."""
        work = self.polled.get(operation)
        if type(work) is not dist.Work:
            return False
        try:
            future = work.get_future()
            # On an accelerator a future is complete as soon as its operation is queued.
            is_out = future.done() and future.value()[0].is_cpu
        except Exception:  # it has no future, has failed, or gives no tensors
            return False
        return is_out and self.polled.pop(operation, None) is not None

    def _oldest(self, count: int | None) -> list[Operation]:
        # `chain` starts to iterate only inside `list`, where no other thread can change the dict.
        return list(islice(chain(self.polled), count))
