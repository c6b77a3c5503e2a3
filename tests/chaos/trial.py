"""Plays faults, each at a random moment of a real incident's life, and counts what went wrong."""

import contextlib
import random
import threading
import time
from collections import defaultdict

from tests.chaos.faults import FAULTS
from tests.chaos.patients import Patient
from tests.chaos.site import Site, subject_of
from tests.support.rigs import wait_for

_PATIENCE_SECONDS = 90


def play(folder, store, rounds, seed, longest_seconds=12.0, on_round=lambda names: None):
    """Returns what must all be empty, and figures that only inform. Each round has a hang and a broken GPU."""
    dice, patients = random.Random(seed), {}
    with contextlib.ExitStack() as stack:
        site = Site(stack, folder, store, seed)
        site.start_job()
        for number, names in enumerate(rounds):
            on_round(names)
            own = [stack.enter_context(contextlib.closing(Patient(site, 2 * number + side))) for side in range(2)]
            patients |= dict.fromkeys(own, "+".join(names))
            illnesses = [_start_illness(site, patient, dice.uniform(0, 5)) for patient in own]
            _overlap([FAULTS[name](site, dice) for name in names], dice, longest_seconds)
            site.wait_until_whole()
            for illness, patient in zip(illnesses, own, strict=True):
                illness.join()
                patient.close()
        harmed = [] if site.finish_job() else [site.logs()]
        return _judged(site, patients, harmed)


def _overlap(faults, dice, longest_seconds):
    """All stand at once for a time. They are mended in any order, and nothing gets time to catch up in between."""
    stacks = [contextlib.ExitStack() for _ in faults]
    for stack, fault in zip(stacks, faults, strict=True):
        time.sleep(dice.uniform(0, 3))
        stack.enter_context(fault)
    time.sleep(longest_seconds * dice.random() ** 2)  # mostly short, and some past every time limit
    for stack in dice.sample(stacks, len(stacks)):
        stack.close()
        time.sleep(dice.uniform(0, 1))


def _start_illness(site, patient, onset):
    def has_heard(status):
        return any(body["data"]["status"] == status for _, body in site.messages(patient.name))

    def has_heard_of_cordon():
        # A repair between the site's command and its record would rightly make the next leader undo the cordon.
        return any(
            "has cordoned" in line for _, body in site.messages(patient.name) for line in body["data"]["remediation"]
        )

    def course():
        with contextlib.suppress(AssertionError):  # what is missing is counted at the end
            time.sleep(onset)
            patient.fall_ill()
            wait_for(lambda: has_heard("open"), "", _PATIENCE_SECONDS)
            wait_for(lambda: patient.has_job or has_heard_of_cordon(), "", _PATIENCE_SECONDS)
            patient.recover()
            wait_for(lambda: has_heard("resolved"), "", _PATIENCE_SECONDS)

    (illness := threading.Thread(target=course, daemon=True)).start()
    return illness


def _judged(site, patients, harmed):
    stored = defaultdict(list)
    for incident in site.viewer.find(""):
        stored[incident.job or incident.culprits[0].node].append(incident)
    wrong = {name: [] for name in ("lost", "told_twice", "false_pages", "wrong_actions")} | {"harmed": harmed}
    actions, names = site.actions(), {patient.name for patient in patients}
    for patient, fault in patients.items():
        events = [body["type"] for body in dict(site.messages(patient.name)).values()]
        cordons = actions.pop(f"cordon {patient.name}", 0)
        story = f"{patient.name} under {fault}: {events}, {cordons} cordon(s), {len(stored[patient.name])} stored"
        counts = (events.count("incident.opened"), events.count("incident.resolved"), len(stored[patient.name]))
        wrong["lost"] += [story] * (min(counts) < 1)
        wrong["told_twice"] += [story] * (max(counts) > 1)
        wrong["wrong_actions"] += [story] * (cordons != (not patient.has_job))
    wrong["wrong_actions"] += list(actions)
    others = [body["data"] for _, body in site.messages() if subject_of(body["data"]) not in names]
    wrong["false_pages"] = sorted({item["summary"] for item in others if item["severity"] == "page"})
    wrong["lost"] += site.refusals
    return wrong, {
        "tickets": list({item["id"]: item["summary"] for item in others if item["severity"] == "ticket"}.values()),
        "redeliveries": len(site.messages()) - len(dict(site.messages())),
        "catch_up_seconds": site.catch_up_seconds,
    }
