"""Turns what the hooks observe into records."""

from collections.abc import Callable, Sequence
from threading import get_ident
from time import monotonic
from typing import Any

import torch

from stallwatch.ring import OPERATION_FIELDS, Flag, Kind, Lane, Span, StepSource, Usage

from .cpu_queue import CpuQueue
from .device_timeline import DeviceTimeline
from .frames import Locator
from .groups import Channel, Groups
from .operations import Operation, Outstanding
from .ring_writer import RingWriter
from .steps import StepCounter

_MAX_IN_SCOPE = 4096
_HOOK_FRAMES = 4  # at least: `site`, `issue`, its caller, and a wrapper or `tell`
_CATCH_UP_SECONDS = 0.00015
_OVERDUE_SECONDS = 0.00005  # reading the CPU queue is a system call, and a thread that keeps writing is not queued

# Those that every collective needs. Python looks up a global several times faster than a class's attribute.
_ISSUE, _RETURN, _WAIT, _DONE = Kind.ISSUE, Kind.RETURN, Kind.WAIT, Kind.DONE
_ON_DEVICE, _SIDE_THREAD, _BATCHED = Flag.ON_DEVICE, Flag.SIDE_THREAD, Flag.BATCHED
_REPEAT = StepSource.REPEAT
_pack_fields = OPERATION_FIELDS.pack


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
        self._write = ring.write
        self._make_timeline = make_timeline
        self._cpu_queue = CpuQueue()
        self._due_at = 0.0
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
            flags = _ON_DEVICE
            channel.on_device = True
        site = self.locator.site(_HOOK_FRAMES)
        operation = Operation()
        operation.thread = thread = get_ident()
        if thread != self.training_thread and torch._C._current_graph_task_id() == -1:
            flags |= _SIDE_THREAD
        else:
            steps = self.steps
            may_mark_step = steps.source <= _REPEAT and in_loop and not self._scope_depth
            if may_mark_step and steps.at_operation((site, channel.id, op)):
                self._boundary()
            steps.operations += 1
        if self.outstanding.polled:
            self.poll(all_of_them=False)
        channel.seq = seq = channel.seq + 1
        operation.flags, operation.fields = flags, (channel.id, seq, op, size, dtype, site)
        operation.packed = packed = _pack_fields(seq, size, channel.id, op, dtype, site)
        operation.finished = operation.in_call = False
        operation.has_handle = operation.group = None
        if self.ring.write_operation(_ISSUE, flags, packed) >= self._due_at:
            self._catch_up(flags, was_waiting=False)
        if self.device:
            self._echo_start(_ISSUE, [operation])
        return operation

    def returned(self, operation: Operation, work: Any, is_sync: bool, outputs: Sequence[Any] | None) -> None:
        """`outputs` is None for a send or a receive: those are not polled, and posting one is never a wait."""
        flags = operation.flags
        on_device = flags & _ON_DEVICE
        if self._batches and (on_device or work is None) and (batch := self._batches.get(get_ident())) is not None:
            batch.append(operation)
        elif work is None:
            if self.device and on_device:
                self.device.follow(_WAIT, operation)
            self.waited([operation])
            return
        elif is_sync and not on_device:
            self.outstanding.add(work, [operation], None, False)
            operation.in_call = True
            return
        else:
            self.outstanding.add(work, [operation], outputs, not on_device)
            if self._scope_depth and outputs is not None and not flags & _SIDE_THREAD:
                flags |= self._add_to_scope(operation)
        if self.ring.write_operation(_RETURN, flags, operation.packed) >= self._due_at:
            self._catch_up(flags, was_waiting=True)
        if self.device:
            self._echo_return(operation)

    def begin_tensor_wait(self, tensor: torch.Tensor) -> list[Operation] | None:
        operation = self.outstanding.of_output(tensor.data_ptr())
        return self._begin_wait([operation], get_ident()) if operation else None

    def begin_work_wait(self, work: Any) -> list[Operation] | None:
        operations = self.outstanding.of_work(work, thread := get_ident())
        if operations and not operations[0].in_call:
            return self._begin_wait(operations, thread)
        return operations

    def _begin_wait(self, operations: list[Operation], thread: int) -> list[Operation] | None:
        if operations[0].finished:
            return None
        on_side = thread != self.training_thread and torch._C._current_graph_task_id() == -1
        batched = 0
        for operation in operations:
            operation.flags = flags = operation.flags | _SIDE_THREAD if on_side else operation.flags & _ON_DEVICE
            self.outstanding.polled.pop(operation, None)  # the wait will tell how it ends
            if self.ring.write_operation(_WAIT, flags | batched, operation.packed) >= self._due_at:
                self._catch_up(flags, was_waiting=False)
            batched = _BATCHED
        if self.device:
            self._echo_start(_WAIT, operations)
        return operations

    def waited(self, operations: list[Operation], work: Any = None) -> None:
        for operation in operations:
            operation.finished = True
            kind = _RETURN if operation.flags & _ON_DEVICE else _DONE  # only a GPU's echo says that it is done
            if self.ring.write_operation(kind, operation.flags, operation.packed) >= self._due_at:
                self._catch_up(operation.flags, was_waiting=True)
            if self.device:
                self._echo_return(operation, is_done=True)
            if operation.group and work is not None:
                self._count_source(operation, work)

    def failed(self, operations: list[Operation]) -> None:
        for operation in operations:
            operation.finished = True
            self.outstanding.polled.pop(operation, None)
            self.ring.write_operation(Kind.FAIL, operation.flags, operation.packed)
            self._catch_up(operation.flags, was_waiting=True)
            if self.device:
                self._echo_return(operation)

    def _catch_up(self, flags: int, was_waiting: bool) -> None:
        """What follows a record of the training thread, unless it was done a moment ago."""
        if flags & _SIDE_THREAD:
            return
        now = monotonic()
        if self._cpu_queue.contended and now > self._due_at + _OVERDUE_SECONDS:
            (self._cpu_queue.discount if was_waiting else self._cpu_queue.mark)()
        self._due_at = now + _CATCH_UP_SECONDS
        self.moves += 1

    def _count_source(self, operation: Operation, work: Any) -> None:
        """A receive from any source has matched: from now on it counts as one from that peer."""
        if channel := operation.group.peer_channel(Lane.RECEIVE, work._source_rank()):
            channel.seq += 1
            self._write(Kind.COUNT, 0, channel.id, channel.seq)

    def poll(self, all_of_them: bool) -> None:
        for operation in self.outstanding.take_finished(all_of_them):
            self.ring.write_operation(Kind.SEEN_DONE, operation.flags, operation.packed)

    # Coalesced batches

    def begin_batch(self) -> None:
        self._batches[get_ident()] = []

    def end_batch(self, work: Any) -> None:
        operations = self._batches.pop(get_ident(), None)
        if operations and work is not None:
            self.outstanding.add(work, operations, None, False)
        elif operations and self._begin_wait(operations, get_ident()):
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

    def _add_to_scope(self, operation: Operation) -> int:
        if len(self._in_scope) >= _MAX_IN_SCOPE:
            return 0
        self._in_scope.append(operation)
        return Flag.IN_SCOPE

    def end_scope(self, raised: bool) -> None:
        self._scope_depth -= 1
        if self._scope_depth:
            return
        issued, self._in_scope = self._in_scope, []
        self.outstanding.let_go_of_all()
        unwaited = [operation for operation in issued if not operation.finished]
        polled = self.outstanding.polled
        if raised and unwaited:
            self.failed([next((operation for operation in unwaited if operation in polled), unwaited[-1])])
        elif unwaited:
            self._finish_in_scope(unwaited)
        was_waited = bool(unwaited) and not raised and unwaited[-1] not in polled
        if was_waited and self._cpu_queue.contended:
            self._cpu_queue.discount()
        self._write(Kind.END, op=Span.SCOPE, size=was_waited)

    def _finish_in_scope(self, operations: list[Operation]) -> None:
        self.poll(all_of_them=True)
        for operation in filter(self.outstanding.take_if_result_is_out, operations):
            self.ring.write_operation(Kind.SEEN_DONE, operation.flags, operation.packed)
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

    def _echo_return(self, operation: Operation, is_done: bool = False) -> None:
        assert self.device
        if operation.flags & _ON_DEVICE:
            if is_done:
                self.device.mark(_DONE, operation)
        elif not operation.flags & _SIDE_THREAD:
            self.device.time_block(Kind.END)
