"""Plays faults, each at a random moment of a real incident's life, and counts what went wrong."""

import contextlib
import random
import threading
import time
from collections import defaultdict

from tests.chaos.faults import FAULTS
from tests.chaos.patients import Patient
from tests.chaos.site import Site, subject_of
from tests.rigs import wait_for

_PATIENCE_SECONDS = 90


def play(folder, store, names, seed, longest_seconds=12.0, on_fault=lambda name: None):
    """Returns what must all be empty, and figures that only inform."""
    dice, patients = random.Random(seed), {}
    with contextlib.ExitStack() as stack:
        site = Site(stack, folder, store, seed)
        site.start_job()
        for number, name in enumerate(names, seed):
            on_fault(name)
            with contextlib.closing(Patient(site, number)) as patient:
                patients[patient] = name
                _round(site, patient, FAULTS[name](site, dice), dice, longest_seconds)
        harmed = [] if site.finish_job() else [site.logs()]
        return _judged(site, patients, harmed)


def _round(site, patient, fault, dice, longest_seconds):
    def has_heard(status):
        return any(body["data"]["status"] == status for _, body in site.messages(patient.name))

    def course():
        with contextlib.suppress(AssertionError):  # what is missing is counted at the end
            time.sleep(onset)
            patient.fall_ill()
            wait_for(lambda: has_heard("open"), "", _PATIENCE_SECONDS)
            wait_for(lambda: patient.has_job or site.actions()[f"cordon {patient.name}"], "", _PATIENCE_SECONDS)
            patient.recover()
            wait_for(lambda: has_heard("resolved"), "", _PATIENCE_SECONDS)

    onset = dice.uniform(0, 2)
    (illness := threading.Thread(target=course, daemon=True)).start()
    time.sleep(dice.uniform(0, 3.5))
    with fault:
        time.sleep(longest_seconds * dice.random() ** 2)  # mostly short, and some past every time limit
    site.wait_until_whole()
    illness.join()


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
