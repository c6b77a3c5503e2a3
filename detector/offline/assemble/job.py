"""Builds the state of one job from all its files."""

from dataclasses import replace

from stallwatch.config.thresholds import Thresholds
from stallwatch.protocol.batch import Activity, ExitInfo, Frontier, Identity, RankReport, Stack
from stallwatch.text import format

from ...analysis.stall import exit_status
from ...state.file_origin import FileOrigin
from ...state.job import JobState
from ...state.log_evidence import LoggedLine
from ..parsers.parsed import ParsedFile, Process
from . import dumps, steps
from .frontiers import Frontiers
from .logs import JobLogs

NOW = 2e10  # the clock for files; large enough that subtracting any fault's age leaves a positive time


class JobFiles:
    """The logs, dumps, RAS reports and timings of one job, joined.

    The ranks' positions come from the first of these that shows a wait: dumps, RAS reports, logs. `warnings` is
    complete only after `state` has been called.
    """

    def __init__(self, name: str, files: list[ParsedFile]) -> None:
        self._name = name
        self._job_logs = JobLogs(files)
        self._logs, self._timeouts = self._job_logs.logs, self._job_logs.timeouts
        self._log_of = {host: log for log in self._logs for host in log.nccl}
        self._rank_exits = self._job_logs.rank_exits
        self._timings = steps.merged(item for parsed in files for item in parsed.timings)
        self.dumped = dumps.from_dumps(files)
        from_ras, from_logs = dumps.from_ras(files), dumps.JobPositions(self._timeouts.positions())
        self._chosen = next((item for item in (self.dumped, from_ras, from_logs) if item.has_waits), self.dumped)
        self.is_from_dumps = self._chosen is self.dumped and self.dumped.has_waits
        self.may_be_moving = self._chosen.may_be_moving and not self._timeouts.has_any
        self.processes = self._processes()
        self._is_from_logs = self._chosen is from_logs
        self.exits = self._rank_exits.exits()  # under None: that of a process whose rank is not known
        known = [
            *self.dumped.positions,
            *self._chosen.positions,
            *self.processes,
            *self._rank_exits.ranks,
            *self._timeouts.ranks,
            *self._timings,
        ]
        sizes = [log.world_size for log in self._logs] + [item.world_size for item in self._timings.values()]
        sizes += [position.world_size for position in self.dumped.positions.values()]
        self._stated_size = max([*sizes, self._timeouts.world_size])
        self._world_size = max([self._stated_size, *(log.local_size for log in self._logs), *(r + 1 for r in known)])
        self.warnings = list(self.dumped.warnings)

    @property
    def failed_at(self) -> float | None:
        """The Unix time of the job's failure or last recorded call, if a file gives one."""
        times = [*(p.last_time for p in self.dumped.positions.values()), *(log.failed_at for log in self._logs)]
        return max(filter(None, times), default=None)

    @property
    def ranks_without_dump(self) -> set[int]:
        """The ranks whose dump is missing or out of date. Empty if there are no dumps at all."""
        return set(range(self._world_size)).difference(self.dumped.positions) if self.dumped.positions else set()

    def by_host(self) -> dict[str, list[Process]]:
        found: dict[str, list[Process]] = {}
        for process in self.processes.values():
            if process.host:
                found.setdefault(process.host, []).append(process)
        return found

    def _processes(self) -> dict[int, Process]:
        """Return where each rank ran, merged from all mentions of it.

        NCCL's lines take precedence over a launcher's, and a host's name over its address.
        """
        mentions = [Process(host, rank=rank) for log in self._logs for rank, host in log.rank_hosts.items()]
        mentions += [process for log in self._logs for process in log.processes]
        mentions += [Process(item.node, rank=rank) for rank, item in self._timings.items() if item.node]
        found: dict[int, Process] = {}
        for process in sorted(
            mentions, key=lambda p: (bool(p.pci_bus_id), not (p.host or "0").replace(".", "").isdigit())
        ):
            if process.rank is not None:
                known = found.get(process.rank, process)
                found[process.rank] = replace(
                    process, **{k: v for k, v in vars(known).items() if vars(process)[k] is None}
                )
        return found

    def state(self, thresholds: Thresholds, kernel_lines: list[LoggedLine]) -> JobState | None:
        """Return the job as the analysis expects it, or None if the files show nothing of one. Call it once."""
        positions, timeouts = self._chosen.positions, self._timeouts
        logs = self._job_logs.evidence(self.processes, kernel_lines, self._is_from_logs)
        ended = dict(self.exits)
        unranked = ended.pop(None, None)
        ranks = sorted({*positions, *self.processes, *self._timings, *(rank for rank in ended if rank is not None)})
        # An extra rank carries what belongs to no known rank: an exit, or NCCL's lines about the network.
        has_lines = self._logs or logs.kernel_lines or logs.stack_dumps
        extra_rank = self._world_size if unranked or (not ranks and has_lines) else None
        if logs.had_recovered or not (self._rank_exits.first_cause or logs.stop):
            self.warnings += self._job_logs.warnings(is_seen_running=bool(self._timings or self.dumped.positions))
        if self.ranks_without_dump:
            self.warnings.append(f"there is no dump of {format.ranks(self.ranks_without_dump)}")
        if not ranks and extra_rank is None:
            return None
        origin = FileOrigin(self._blind_spots(), self.may_be_moving, self._job_logs.had_finished, extra_rank, logs)
        job = JobState(self._name, self._world_size + (extra_rank is not None), origin)
        job.is_closed = True
        frontiers = Frontiers(positions, self._world_size)
        for rank in ranks:
            waited = timeouts.by_rank[rank].seconds if rank in timeouts.by_rank else timeouts.seconds
            frontier = frontiers.of(rank, waited) if rank in positions else None
            job.update(self._report(job, rank, frontier, ended.get(rank)), NOW)
        if extra_rank is not None:
            job.update(self._report(job, extra_rank, None, unranked), NOW)
        if self._timings:
            self.warnings += steps.load_history(job, self._timings, thresholds, NOW)
        return job

    def _blind_spots(self) -> list[str]:
        spots = list(self._chosen.blind_spots)
        if self.ranks_without_dump:
            spots.append(f"there is no dump of {format.ranks(self.ranks_without_dump)}")
        if self.may_be_moving:
            spots.append(
                "the files show only one moment, and ranks also differ briefly in a job that is running normally"
            )
        elif self.is_from_dumps and not self._timeouts.has_any:
            spots.append(
                "dumps do not show how long ranks had waited; this verdict assumes they were written in a hang"
            )
        if self._chosen.has_waits and not self._stated_size:
            spots.append(f"no file gives the job's size, so there may be more than {self._world_size} ranks")
        if self._timings and len(self._timings) < self._world_size:
            spots.append(f"there are timings of {format.count(len(self._timings), 'rank')}, and the job has more")
        return spots

    def _report(self, job: JobState, rank: int, frontier: Frontier | None, ending: ExitInfo | None) -> RankReport:
        """Return the report that this rank's exporter would have sent."""
        process, timings = self.processes.get(rank), self._timings.get(rank)
        process = process or Process(self._rank_exits.unranked_host if rank == self._world_size else None)
        position = self._chosen.positions.get(rank)
        is_on_gpu = (position and position.is_on_gpu) or (timings and timings.is_on_gpu)
        identity = Identity(
            job.name,
            rank,
            job.world_size,
            process.host,
            gpu_model="GPU" if is_on_gpu else None,
            pci_bus_id=process.pci_bus_id,
            stage=timings.stage if timings else None,
        )
        # A victim was waiting in some operation. If no file shows which, its position counts as unknown.
        is_victim = bool(ending and ending.raised and exit_status.is_peer_error(ending.raised.origin or ending.raised))
        is_placed = frontier is not None and (frontier.wait is not None or not is_victim)
        host = process.host if process.host in self._log_of or job.ranks else next(iter(self._log_of), None)
        log = self._log_of.get(host or "")
        stack = position.stack if position else []
        return RankReport(
            f"files-{rank}",
            identity,
            0.0,
            process.pid,
            frontier or Frontier(),
            Activity(),
            ending,
            stacks=[Stack("in its wait" if frontier and frontier.wait else "in its last call", stack, "training")]
            if stack
            else [],
            recording=is_placed,
            nccl_settings=log.settings if log else {},
            nccl_log=log.nccl[host] if log and host else None,
        )
