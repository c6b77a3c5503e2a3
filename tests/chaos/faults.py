"""Each fault stands inside its `with` block, and is mended at the end. Others may stand meanwhile."""

import asyncio
import contextlib
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import nats

from stallwatch.bus.subjects import SLOTS, Subjects
from tests.chaos import crowds
from tests.chaos.site import PORTS
from tests.support.bus import PASSWORDS
from tests.support.rigs import need, wait_for


def detector_killed(site, dice):
    site.detectors[site.likely_active()].kill()
    yield
    site.restart_ended_detectors()


def detector_stopped(site, dice):
    site.detectors[site.likely_active()].popen.terminate()
    yield
    site.restart_ended_detectors()


def detector_frozen(site, dice):
    """With PostgreSQL, for so long that the standby takes over."""
    process = site.detectors[site.likely_active()].popen
    process.send_signal(signal.SIGSTOP)
    yield
    with contextlib.suppress(AssertionError):  # another fault may keep the standby from it
        wait_for(lambda: not site.postgres or "active" in site.roles(), "a takeover", 15)
    process.send_signal(signal.SIGCONT)


def share_killed(site, dice):
    """The detector that is not the leader."""
    site.detectors[1 - site.likely_active()].kill()
    yield
    site.restart_ended_detectors()


def slow_consumer(site, dice):
    """A detector stops reading, and its share of 200 MB is more than NATS buffers for it."""
    process = dice.choice(site.detectors).popen
    process.send_signal(signal.SIGSTOP)
    with contextlib.suppress(OSError, nats.errors.Error), ThreadPoolExecutor(1) as apart:  # NATS may be down
        apart.submit(asyncio.run, _flood(site.nats.url())).result()
    yield
    process.send_signal(signal.SIGCONT)


async def _flood(url):
    host = url.rpartition("@")[2]
    login = {"user": "detector", "password": PASSWORDS["detector"]}
    client = await nats.connect(f"nats://{host}", allow_reconnect=False, max_reconnect_attempts=1, **login)
    for slot in range(SLOTS):
        await client.publish(Subjects("default").batches(slot), bytes(800_000))
    await client.close()


def bus_restarted(site, dice):
    site.nats.kill()
    yield
    site.nats.start()


def exporter_killed(site, dice):
    index = dice.randrange(2)
    site.exporters[index].kill()
    yield
    site.exporters[index] = site.start_exporter(index)


def database_killed(site, dice):
    site.postgres.kill()
    yield
    site.postgres.start()


def disk_full(site, dice):
    yield from _filled(site.bench.state)


def shared_memory_full(site, dice):
    yield from _filled(site.bench.rings)


def partition(site, dice):
    ports = ", ".join(str(server.port) for server in ([site.nats] if site.nats else site.relays))
    chain = f"type filter hook input priority 0; tcp dport {{ {ports} }} drop;"
    subprocess.run([need("nft"), f"add table inet cut {{ chain c {{ {chain} }}; }}"], check=True)
    yield
    subprocess.run([need("nft"), "delete table inet cut"], check=True)


def clock_stepped(site, dice):
    """It stays off by an hour, until the next such fault."""
    site.set_clock(seconds := dice.choice((-3600, 3600)))
    yield
    site.set_clock(-seconds)


def batches_mangled(site, dice):
    before = sum(relay.mangled for relay in site.relays)
    for relay in site.relays:
        relay.is_unruly = True
    yield
    with contextlib.suppress(AssertionError):  # another fault may keep them from coming
        wait_for(lambda: sum(relay.mangled for relay in site.relays) >= before + 10, "batches to mangle", 15)
    for relay in site.relays:
        relay.is_unruly = False


def job_suspended(site, dice):
    """A scheduler reaches the nodes one after the other."""
    for number in (signal.SIGSTOP, signal.SIGCONT):
        for rank in dice.sample(site.ranks, 2):
            rank.popen.send_signal(number)
            time.sleep(dice.uniform(0, 0.3))
        if number == signal.SIGSTOP:
            yield


def thousand_short_jobs(site, dice):
    yield from _beside(crowds.short_jobs(site, PORTS[site.active()], f"short-{dice.getrandbits(24)}", 1000))


def exporters_reconnecting(site, dice):
    crowd = crowds.reconnect(site, PORTS[site.active()], f"crowd-{dice.getrandbits(24)}", 2048)
    site.catch_up_seconds.append((yield from _beside(crowd)))


def _beside(work):
    with ThreadPoolExecutor(1) as apart:
        done = apart.submit(asyncio.run, work)
        yield
        return done.result()


def _filled(folder):
    with contextlib.suppress(OSError), (folder / "filler").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 20))
    yield
    (folder / "filler").unlink()


_WEIGHTS = {
    detector_killed: 6,
    detector_stopped: 2,
    detector_frozen: 2,
    share_killed: 5,
    slow_consumer: 4,
    bus_restarted: 5,
    exporter_killed: 4,
    database_killed: 5,
    disk_full: 4,
    shared_memory_full: 2,
    partition: 4,
    clock_stepped: 2,
    batches_mangled: 3,
    job_suspended: 3,
    thousand_short_jobs: 1,
    exporters_reconnecting: 1,
}
FAULTS = {fault.__name__: contextlib.contextmanager(fault) for fault in _WEIGHTS}


_OF_BUS = (share_killed, slow_consumer, bus_restarted)
_LEFT_OUT = {"sqlite": (database_killed, *_OF_BUS), "postgres": _OF_BUS, "bus": (batches_mangled,)}
_CROWDS = ("thousand_short_jobs", "exporters_reconnecting")  # they need a detector that answers


def drawn(store, count, dice):
    """Rounds of names, `count` in all. The faults of a round overlap. Each comes once before any comes again."""
    weights = {fault.__name__: weight for fault, weight in _WEIGHTS.items() if fault not in _LEFT_OUT[store]}
    rounds = [[name] for name in _CROWDS]
    unplayed = dice.sample(others := [name for name in weights if name not in _CROWDS], len(others))
    while sum(map(len, rounds)) < count:
        names, unplayed = unplayed[:3], unplayed[3:]
        while len(names) < 3:
            names = list(dict.fromkeys([*names, *dice.choices(others, [weights[name] for name in others])]))
        rounds.append(names[: count - sum(map(len, rounds))])
    return dice.sample(rounds, len(rounds))
