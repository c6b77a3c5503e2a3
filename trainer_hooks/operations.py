"""Operations under way, and the ways to find one again from what the job waits on."""

import weakref
from collections import deque
from threading import get_ident
from typing import Any

_MAX_HELD = 256
_MAX_BY_TENSOR = 4096


Fields = tuple[int, int, int, int, int, int]
"""Channel, seq, op, size, dtype and site."""


class Operation:
    """Has defaults and no `__init__`, because one is made for every collective."""

    flags: int
    fields: Fields
    finished = False
    in_call = False  # synchronous: its wait follows at once, so the call and the wait count as one
    work: Any = None  # held only while it is polled, because a Work keeps its tensors alive
    has_handle: Any = None  # a weak reference to the Work
    group: Any = None  # only for a receive from any source


class Outstanding:
    def __init__(self) -> None:
        # pybind hands out the same Python object only while one exists, so the newest Work of each thread
        # is held until the job has had the chance to take it.
        self._newest: dict[int, tuple[Any, list[Operation]]] = {}
        self._by_work: weakref.WeakKeyDictionary[Any, list[Operation]] = weakref.WeakKeyDictionary()
        self._by_tensor: dict[int, Operation] = {}
        self.polled: deque[Operation] = deque()

    def add(self, work: Any, operations: list[Operation]) -> None:
        thread = get_ident()
        if thread in self._newest:
            self.let_go(thread)
        self._newest[thread] = (work, operations)

    def let_go(self, thread: int) -> None:
        work, operations = self._newest.pop(thread, (None, []))
        if operations and not operations[0].finished:
            self._by_work[work] = operations
            for operation in operations:
                operation.has_handle = weakref.ref(work)

    def let_go_of_all(self) -> None:
        for thread in list(self._newest):
            self.let_go(thread)

    def of_work(self, work: Any) -> list[Operation] | None:
        thread = get_ident()
        newest = self._newest.get(thread)
        if newest and newest[0] is work:
            self._newest.pop(thread, None)
            return newest[1]
        for held, operations in list(self._newest.values()):
            if held is work:
                return operations
        return self._by_work.pop(work, None)

    def add_output(self, address: int, operation: Operation) -> None:
        if len(self._by_tensor) >= _MAX_BY_TENSOR:
            self._by_tensor = {key: op for key, op in list(self._by_tensor.items())[-64:] if not op.finished}
        self._by_tensor[address] = operation

    def of_output(self, address: int) -> Operation | None:
        return self._by_tensor.pop(address, None)

    def poll_later(self, work: Any, operation: Operation) -> None:
        operation.work = work
        self.polled.append(operation)
        if len(self.polled) > _MAX_HELD:
            self.polled.popleft().work = None

    def newly_finished(self, all_of_them: bool) -> list[Operation]:
        """Those that ended without a wait that we saw. Unless `all_of_them`, stops at the first that has not."""
        finished = []
        for operation in list(self.polled) if all_of_them else self._front():
            work = operation.work
            if work is not None and work.is_completed():
                finished.append(operation)
        return finished

    def _front(self) -> list[Operation]:
        polled = self.polled
        try:
            while polled[0].work is None:
                polled.popleft()
            return [polled[0]]
        except IndexError:
            return []
