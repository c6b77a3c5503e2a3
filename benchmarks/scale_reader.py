"""Reads a detector's API during a benchmark, as Prometheus and an operator would, and checks what it shows."""

import asyncio
import re
import time
from collections.abc import Sequence

import httpx

from stallwatch.protocol import tokens

from .scale_job import Job

_SCRAPE_SECONDS = 15.0


class Reader:
    """`token` is the detector's own. `job` is the one with the faults, and `others` are healthy."""

    def __init__(self, job: Job, port: int, token: str, others: Sequence[Job] = ()) -> None:
        headers = {"Authorization": f"Bearer {tokens.mint(token, 'viewer', 'benchmark')}"}
        self._client = httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=60, trust_env=False
        )
        self._job, self._ranks = job, sum(item.world_size for item in (job, *others))
        self._named: set[str] = set()
        self._overdue: set[tuple[str, str]] = set()  # one that comes after its deadline is late, and not wrong
        self.scrape_seconds: list[float] = []

    async def close(self) -> None:
        await self._client.aclose()

    async def scrape_forever(self) -> None:
        while True:
            asked_at = time.monotonic()
            await self._get("/metrics")
            self.scrape_seconds.append(time.monotonic() - asked_at)
            await asyncio.sleep(_SCRAPE_SECONDS - self.scrape_seconds[-1])

    async def unseen_ranks(self, least_step: int) -> int:
        """A detector that has fallen behind or gone blind would look cheap."""
        jobs = (await self._get("/api/v1/status")).json()["jobs"]
        if incidents := (await self._get("/api/v1/incidents")).json()["incidents"]:
            raise RuntimeError(f"a verdict on a healthy job: {incidents[0]['summary']}")
        watched: int = sum(job["watched_ranks"] for job in jobs if job["step"] >= least_step)
        return self._ranks - watched

    async def check_for_errors(self) -> None:
        errors = re.findall(r"^stallwatch_detector_errors_total\S+ (\S+)", (await self._get("/metrics")).text, re.M)
        if not errors or any(map(float, errors)):
            raise RuntimeError(f"the detector counts errors of its own: {errors}")

    async def owned_jobs(self) -> int:
        text = (await self._get("/metrics")).text
        return int(float(re.findall(r"^stallwatch_detector_owned_jobs\S* (\S+)", text, re.M)[0]))

    async def named_at(self, verdict: tuple[str, str], deadline: float) -> float:
        """When the API first shows that kind and cause, with its culprit and nobody else; infinity if it never does."""
        while time.monotonic() < deadline:
            for incident in (await self._get("/api/v1/incidents")).json()["incidents"]:
                if incident["id"] in self._named:
                    continue
                named, ranks = (incident["kind"], incident["cause"]), [item["rank"] for item in incident["culprits"]]
                is_right = named in (verdict, *self._overdue) and ranks == [self._job.culprit]
                if not is_right or incident["job"] != self._job.name:
                    raise RuntimeError(f"a wrong verdict: {incident['summary']}")
                self._named.add(incident["id"])
                if named == verdict:
                    return time.monotonic()
            await asyncio.sleep(0.1)
        self._overdue.add(verdict)
        return float("inf")

    async def _get(self, path: str) -> httpx.Response:
        return (await self._client.get(path)).raise_for_status()
