"""Turns what the hooks observe into records."""

import sys
from collections.abc import Callable, Sequence
from threading import get_ident
from time import monotonic
from typing import Any

import torch

from stallwatch.ring import Flag, Kind, Lane, Span, StepSource, Usage

from .cpu_queue import CpuQueue
from .device_timeline import DeviceTimeline
from .frames import Locator
from .groups import Channel, Groups
from .operations import Operation, Outstanding
from .ring_writer import RingWriter
from .steps import StepCounter

_MAX_IN_SCOPE = 4096


class Recorder:
    def __init__(self, ring: RingWriter, make_timeline: Callable[[RingWriter], DeviceTimeline]) -> None:
        self.ring = ring
        self.groups = Groups(ring)
        self.locator = Locator(ring)
        self.steps = StepCounter()
        self.outstanding = Outstanding()
        self.training_thread = get_ident()
        self.moves = 0  # rises whenever training communicates or steps
        self.steps_are_timed = True  # not where waits are unseen
        self.device: DeviceTimeline | None = None
        self.before_first_operation: Callable[[], None] | None = None
        self.on_first_device_operation: Callable[[], None] | None = None
        self._write, self._write_operation = ring.write, ring.write_operation
        self._make_timeline = make_timeline
        self._cpu_queue = CpuQueue()
        self._scope_depth = 0
        self._in_scope: list[Operation] = []
        self._batches: dict[int, list[Operation]] = {}

    # Operations

    def issue(
        self, channel: Channel, op: int, size: int = 0, dtype: int = 0, on_device: bool = False, in_loop: bool = False
    ) -> Operation | None:
        """Call it before the operation, so that the record survives whatever happens inside.

        `in_loop` marks the kinds of operation whose repetition can stand for a step.
        """
        flags = 0
        if on_device:
            if self.device is None:
                self._start_device()
            if self.device and self.device.is_capturing():
                return None  # nothing runs now, and a replay passes no hook
            flags = Flag.ON_DEVICE
            channel.on_device = True
        # Above the hooks' own frames. There is none on autograd's thread for a GPU, where DDP calls from C++.
        site = self.locator.site(sys._getframe(3).f_back)
        if get_ident() != self.training_thread and torch._C._current_graph_task_id() == -1:
            flags |= Flag.SIDE_THREAD
        else:
            steps = self.steps
            may_mark_step = steps.source <= StepSource.REPEAT and in_loop and not self._scope_depth
            if may_mark_step and steps.at_operation((site, channel.id, op)):
                self._boundary()
            steps.operations += 1
            self.moves += 1
        if self.outstanding.polled:
            self.poll(all_of_them=False)
        channel.seq = seq = channel.seq + 1
        operation = Operation()
        operation.flags, operation.fields = flags, (channel.id, seq, op, size, dtype, site)
        now = self._write_operation(Kind.ISSUE, flags, operation.fields)
        if now >= self._cpu_queue.due_at and not flags & Flag.SIDE_THREAD:
            self._cpu_queue.mark(now)
        if self.device:
            self._echo_start(Kind.ISSUE, [operation])
        return operation

    def returned(self, operation: Operation, work: Any, is_sync: bool, outputs: Sequence[Any] | None) -> None:
        """`outputs` is None for a send or a receive: those are not polled, and posting one is never a wait."""
        on_device = operation.flags & Flag.ON_DEVICE
        batch = self._batches.get(get_ident()) if self._batches else None
        if batch is not None and (on_device or work is None):
            batch.append(operation)
            self._leave(Kind.RETURN, operation)
            return
        if work is None:
            if self.device and on_device:
                self.device.follow(Kind.WAIT, operation)
            self.waited([operation])
            return
        self.outstanding.add(work, [operation])
        if is_sync and not on_device:
            operation.in_call = True
            return
        flags = 0
        if outputs is not None:
            for output in outputs:
                self.outstanding.add_output(output.data_ptr(), operation)
            if not on_device:
                self.outstanding.poll_later(work, operation)
            if self._scope_depth and not operation.flags & Flag.SIDE_THREAD and len(self._in_scope) < _MAX_IN_SCOPE:
                self._in_scope.append(operation)
                flags = Flag.IN_SCOPE
        self._leave(Kind.RETURN, operation, flags)

    def begin_work_wait(self, work: Any) -> list[Operation] | None:
        operations = self.outstanding.of_work(work)
        if operations and not operations[0].in_call:
            return self._begin_wait(operations)
        return operations

    def begin_tensor_wait(self, tensor: torch.Tensor) -> list[Operation] | None:
        operation = self.outstanding.of_output(tensor.data_ptr())
        return self._begin_wait([operation]) if operation else None

    def _begin_wait(self, operations: list[Operation]) -> list[Operation] | None:
        if operations[0].finished:
            return None
        on_side = get_ident() != self.training_thread and torch._C._current_graph_task_id() == -1
        for index, operation in enumerate(operations):
            operation.flags = operation.flags & ~Flag.SIDE_THREAD | (Flag.SIDE_THREAD if on_side else 0)
            operation.work = None  # the wait will tell how it ends
            now = self._write_operation(Kind.WAIT, operation.flags | (Flag.BATCHED if index else 0), operation.fields)
        if now >= self._cpu_queue.due_at and not on_side:
            self._cpu_queue.mark(now)
        if self.device:
            self._echo_start(Kind.WAIT, operations)
        return operations

    def waited(self, operations: list[Operation], work: Any = None) -> None:
        for operation in operations:
            operation.finished = True
            if operation.flags & Flag.ON_DEVICE and self.device:
                self._leave(Kind.RETURN, operation)
                self.device.mark(Kind.DONE, operation)
            else:
                self._leave(Kind.DONE, operation)
            if operation.group and work is not None:
                self._count_source(operation, work)

    def failed(self, operations: list[Operation]) -> None:
        for operation in operations:
            operation.finished = True
            operation.work = None
            self._leave(Kind.FAIL, operation)

    def _leave(self, kind: int, operation: Operation, flags: int = 0) -> None:
        now = self._write_operation(kind, operation.flags | flags, operation.fields)
        if not operation.flags & Flag.SIDE_THREAD:
            self.moves += 1
            if now >= self._cpu_queue.due_at:
                self._cpu_queue.discount(now)
            if self.device and not operation.flags & Flag.ON_DEVICE:
                self.device.time_block(Kind.END)

    def _count_source(self, operation: Operation, work: Any) -> None:
        """A receive from any source has matched: from now on it counts as one from that peer."""
        if channel := operation.group.peer_channel(Lane.RECEIVE, work._source_rank()):
            channel.seq += 1
            self._write(Kind.COUNT, 0, channel.id, channel.seq)

    def poll(self, all_of_them: bool) -> None:
        for operation in self.outstanding.newly_finished(all_of_them):
            operation.work = None
            self._write_operation(Kind.SEEN_DONE, operation.flags, operation.fields)

    # Coalesced batches

    def begin_batch(self) -> None:
        self._batches[get_ident()] = []

    def end_batch(self, work: Any) -> None:
        operations = self._batches.pop(get_ident(), None)
        if operations and work is not None:
            self.outstanding.add(work, operations)
        elif operations and self._begin_wait(operations):
            self.waited(operations)

    # Scopes: calls, such as `backward`, that wait in C++ for what was issued inside them

    def begin_scope(self, is_backward: bool) -> bool:
        if get_ident() != self.training_thread and (self._scope_depth or not self.adopt_thread()):
            return False
        if is_backward and not self._scope_depth:
            if self.steps.at_backward():
                self._boundary()
            self.steps.backward_passes += 1
        self._scope_depth += 1
        return True

    def end_scope(self, raised: bool) -> None:
        self._scope_depth -= 1
        if self._scope_depth:
            return
        issued, self._in_scope = self._in_scope, []
        self.outstanding.let_go_of_all()
        unwaited = [operation for operation in issued if not operation.finished]
        if raised and unwaited:
            self.failed([next((operation for operation in unwaited if operation.work is not None), unwaited[-1])])
        elif unwaited:
            self._finish_in_scope(unwaited)
        was_waited = bool(unwaited) and not raised and unwaited[-1].work is None
        if was_waited and (now := monotonic()) >= self._cpu_queue.due_at:
            self._cpu_queue.discount(now)
        self._write(Kind.END, op=Span.SCOPE, size=was_waited)

    def _finish_in_scope(self, operations: list[Operation]) -> None:
        self.poll(all_of_them=True)
        if self.device and not self.device.is_capturing():
            # A Work that the job still holds will be waited for later, in plain sight.
            waited = [op for op in operations if op.flags & Flag.ON_DEVICE and not (op.has_handle and op.has_handle())]
            for operation in waited:
                self.device.follow(Kind.WAIT, operation)
            for operation in waited:
                operation.finished = True
                self.device.mark(Kind.DONE, operation)

    # Steps and spans

    def optimizer_stepped(self, optimizer: int) -> None:
        on_training_thread = get_ident() == self.training_thread or self._scope_depth or self.adopt_thread()
        if on_training_thread and self.steps.at_optimizer_step(optimizer):
            self._boundary()

    def adopt_thread(self) -> bool:
        """Some frameworks make the groups on one thread and train on another."""
        if self.steps.source > StepSource.REPEAT and self.steps.started:
            return False
        self.training_thread = get_ident()
        self._cpu_queue.close()
        self._cpu_queue = CpuQueue()
        return True

    def _boundary(self) -> None:
        steps, device = self.steps, self.device
        queued, queued_own = self._cpu_queue.end_step()
        if queued:
            self._write(Kind.USAGE, op=Usage.CPU_QUEUE, value=queued)
            self._write(Kind.USAGE, op=Usage.CPU_QUEUE_OWN, value=queued_own)
        self.ring.step = steps.number
        self.moves += 1
        flags = (Flag.STARTED if steps.started else 0) | (Flag.ON_DEVICE if device else 0)
        flags |= 0 if self.steps_are_timed else Flag.UNTIMED
        fields = (0, steps.backward_passes, steps.source, steps.input_size, 0, 0)
        self._write(Kind.STEP, flags, *fields)
        if device:
            self.outstanding.let_go_of_all()
            device.end_step(fields, steps.number, steps.operations)
        steps.start_next()

    def begin_span(self, span: int) -> bool:
        if get_ident() != self.training_thread and span != Span.GC:
            return False
        self._write(Kind.BEGIN, op=span)
        return True

    def end_span(self, span: int, seconds: float = 0.0) -> None:
        self._write(Kind.END, op=span, value=seconds)

    def begin_phase(self, name: str, timeout_seconds: float) -> bool:
        self._write(Kind.BEGIN, op=Span.PHASE, site=self.ring.text(name), value=timeout_seconds)
        return True

    def end_phase(self) -> None:
        self.end_span(Span.PHASE)

    def close(self) -> None:
        self._cpu_queue.close()

    # The GPU's side

    def _start_device(self) -> None:
        self.device = self._make_timeline(self.ring)
        if self.on_first_device_operation:
            self.on_first_device_operation()

    def _echo_start(self, kind: int, operations: list[Operation]) -> None:
        assert self.device
        for operation in operations:
            if operation.flags & Flag.ON_DEVICE:
                self.device.mark(kind, operation, batched=len(operations) > 1)
            elif not operation.flags & Flag.SIDE_THREAD:
                self.device.time_block(Kind.BEGIN)  # a wait on the host leaves the GPU idle too
