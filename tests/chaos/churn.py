"""Real jobs that come and go, and what the exporter and the detector hold meanwhile."""

import contextlib
import statistics
import sys
import time

import httpx
import psutil

from tests.chaos.site import PORTS, Site
from tests.support.rigs import JOBS, samples

_LOOKS = 60


def churn(folder, store, seconds):
    """Returns the number of jobs, and each figure's median in the middle fifth and in the last."""
    with contextlib.ExitStack() as stack:
        site = Site(stack, folder, store)
        site.wait_until_whole()
        active = site.active()
        parts = {"detector": (site.detectors[active], PORTS[active]), "exporter": (site.exporters[0], 8711)}
        if site.nats:
            parts["owner"] = (site.detectors[1 - active], PORTS[1 - active])
        jobs = site.bench.start(sys.executable, JOBS / "endless.py", "many_jobs", folder, env=site.hooked(0))
        looks = []
        for _ in range(_LOOKS):
            time.sleep(seconds / _LOOKS)
            looks.append(
                {f"{name} {what}": n for name, part in parts.items() for what, n in _held(site, *part).items()}
            )
        assert jobs.popen.poll() is None, jobs.err
        fifths = (looks[_LOOKS * 2 // 5 : _LOOKS * 3 // 5], looks[_LOOKS * 4 // 5 :])
        figures = {name: [statistics.median(look[name] for look in part) for part in fifths] for name in looks[0]}
        return len(jobs.out.split()), figures


def _held(site, started, port):
    process, token = psutil.Process(started.pid), site.client_settings("viewer", "test").read_token()
    headers = {"Authorization": f"Bearer {token}"}
    page = httpx.get(f"http://127.0.0.1:{port}/metrics", headers=headers, trust_env=False, timeout=60)
    return {"MB": process.memory_info().rss / 1e6, "open files": process.num_fds(), "series": len(samples(page.text))}
