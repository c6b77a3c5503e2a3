"""The explorer as a daily tool, in Chromium: finding things, reading them, runs, stacks and downloads."""

from datetime import datetime, timedelta, timezone

import pytest
from msgspec.structs import replace

from stallwatch.detector.store import Database
from stallwatch.incident import Cost, Culprit
from tests.support.browser import explorer
from tests.support.cluster import HOT
from tests.support.databases import put, put_runs
from tests.support.feeds import stored_cluster
from tests.support.incidents import HANG, OVER, START
from tests.support.rigs import SHORT_LIMITS, line_of, served, wait_for
from tests.support.simulated_run import SimulatedRun
from tests.support.traces import checked_events

UUID = "GPU-5a1c9e07-1111-2222-3333-444455556666"


def numbered(number):
    """One a day, on twenty nodes. The ids hold the digits of the Slurm job 1234."""
    opened_at, node = START + timedelta(days=number, hours=12), f"node-{number % 20}"
    culprits = [Culprit(1, node, UUID if number == 7 else None)]
    times = {"opened_at": opened_at, "resolved_at": opened_at + timedelta(minutes=1)}
    job, cost = "1234" if number == 3 else "pretrain", Cost(number % 50, 0)
    return replace(
        OVER, id=f"1234{number:04x}", job=job, headline=f"case {number}.", culprits=culprits, cost=cost, **times
    )


def submit(tab, label, text):
    tab.page.get_by_label(label, exact=True).fill(text)
    tab.page.keyboard.press("Enter")


def first_case(tab):
    return tab.page.locator(".sw-table td.sw-wide").first.inner_text().split("case ")[1].split(".")[0]


def test_filters_are_exact_and_with_order_and_page_in_the_address(bench, tab):
    put(Database(bench.state), *map(numbered, range(260)))
    url = explorer(bench, tab, "--state-dir", bench.state, env={"TZ": "UTC"}).url
    assert "Incidents 1 to 100" in tab.open(url).text
    for shown in ("Incidents 101 to 200", "Incidents 201 to 260 of 260"):
        tab.page.get_by_role("link", name="Next").click()
        assert tab.shows(shown)
    assert (tab.shows("case 0."), tab.page.url) == (True, f"{url}/?page=3")
    submit(tab, "Search", "node-1")
    assert tab.shows("13 incidents")
    submit(tab, "Search", "1234")
    assert (tab.shows("1 incident,"), first_case(tab)) == (True, "3")
    tab.page.go_back()
    assert tab.shows("13 incidents")
    assert tab.page.get_by_label("Search", exact=True).input_value() == "node-1"
    tab.page.get_by_label("Order").select_option("oldest")
    wait_for(lambda: first_case(tab) == "1", "the oldest")
    for query, count, first in (
        ("job=1234", "1 incident,", "3"),
        (f"gpu={UUID.upper()}", "1 incident,", "7"),
        ("node=node-1&from=2026-01-02&to=2026-01-22", "2 incidents", "21"),
        ("node=node-9&sort=cost", "13 incidents", "249"),
    ):
        assert (count in tab.open(f"{url}/?{query}").text, first_case(tab)) == (True, first), query
    for query, message in (
        ("?from=yesterday", "from must be a date"),
        ("?severity=loud", "severity must be one of page, ticket, info"),
        ("runs?page=0", "page must be a number"),
        ("lost-time?from=2026-02-01&to=2026-01-01", "is after the last"),
        ("?page=9", "The list has no page 9"),
        ("runs?run=<b>", "No run is called '<b>'"),
    ):
        assert message in tab.open(f"{url}/{query}").text
    tab.open(f"{url}/nodes")
    submit(tab, "Search", UUID)
    assert (tab.shows("1 node"), tab.page.inner_text(".sw-table td")) == (True, "node-7")


def two_runs(bench):
    for hours, steps in ((3, {}), (1, {"loader": 0.02})):
        started = datetime.now(timezone.utc) - timedelta(hours=hours)
        job = SimulatedRun(job=f"job-{hours}", started=started, torch_version=f"2.{hours}")
        job.train(100, **steps)
        job.train(1, hang=12 * bool(steps))
        job.train(100, **steps)
        job.end()
        put_runs(Database(bench.state), job)
        put(Database(bench.state), *job.pipeline.incidents())
    return job


def test_runs_lead_to_one_run_its_incident_a_comparison_and_the_lost_time(bench, tab):
    job = two_runs(bench)
    url = explorer(bench, tab, "--state-dir", bench.state).url
    assert all(words in tab.open(f"{url}/runs").text for words in ("2 runs", "hang 29.", "120 ms"))
    tab.page.get_by_role("link", name="train.py (job-1)").click()
    assert tab.shows("A step is 20% slower")
    shown = ("standing still in a hang", "seconds since the start", "torch: 2.1, and was 2.3")
    wait_for(lambda: all(words in tab.text for words in shown), lambda: tab.text)  # a page is drawn in parts
    assert tab.page.get_attribute(".sw-split", "aria-label").startswith("compute 44.")
    tab.page.get_by_role("link", name=job.run.losses[0].incident).click()
    assert tab.shows("Rank 1 is stopped")
    tab.page.go_back()
    tab.page.get_by_role("link", name="side by side").click()
    assert tab.shows("Two runs side by side")
    wait_for(lambda: tab.has(".sw-pair .sw-chart") == 2, "both charts")
    submit(tab, "Compare with", "job-1")
    assert tab.shows("A step takes as long")
    tab.page.get_by_role("link", name="Lost time").click()
    assert tab.shows("GPU-hours were lost in 2 runs")
    wait_for(lambda: all(words in tab.text for words in ("process_stopped", "node-0")), lambda: tab.text)
    tab.page.get_by_label("Period").select_option("Last hour")
    wait_for(lambda: "in 2 runs" not in tab.settle().text, "the older run to be left out")


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_pages_are_legible_also_on_a_phone(bench, tab, theme):
    run = two_runs(bench).run
    with stored_cluster(bench.state) as cluster:
        cluster.train(10)
        cluster.set_gpu(3, HOT)
        cluster.train(6, slow=[3])
    put(Database(bench.state), replace(HANG, next_steps=["Read `dmesg -T` on the node."], severity="ticket"))
    tab.page.emulate_media(color_scheme=theme)
    tab.page.set_viewport_size({"width": 375, "height": 740})
    url = explorer(bench, tab, "--state-dir", bench.state).url
    for page in ("", "runs", f"runs?run={run.id}", "nodes", f"?incident={HANG.id}", f"?incident={cluster.incident.id}"):
        text = tab.open(f"{url}/{page}").text
        assert (tab.faint_texts(), tab.too_wide(), "`" in text) == ([], [], False), page
    assert tab.page.evaluate("getComputedStyle(document.querySelector('.stApp')).colorScheme") == theme
    for first in tab.page.locator(".sw-lead dd > :first-child").all():  # the culprit and the next step, unscrolled
        assert first.bounding_box()["y"] + first.bounding_box()["height"] < 740


def test_refresh_keeps_focus_typed_text_and_downloads_and_the_status_line_links_to_what_it_counts(
    bench, tab, make_feed
):
    put(Database(bench.state), replace(HANG, labels={"source": "files"}))
    detector = bench.detector()
    feed = make_feed(detector.url, "pretrain")
    tab.open(explorer(bench, tab, "--detector", detector.url).url)
    assert tab.shows("No open page or ticket")  # the verdict of `analyze` is listed, and does not count
    tab.page.get_by_label("Node", exact=True).click()
    tab.page.keyboard.type("half a na")
    feed.hang()
    assert tab.shows("1 open page")
    tab.next_refresh()
    tab.page.keyboard.type("me")
    assert tab.page.get_by_label("Node", exact=True).input_value() == "half a name"
    tab.page.get_by_role("link", name="1 open page").click()
    assert tab.shows("1 incident")
    tab.page.get_by_role("link", name="rank 1 is stopped").click()
    reason = tab.page.get_by_label("Reason", exact=True)
    reason.click()
    tab.page.keyboard.type("not y")
    assert tab.page.locator('[data-testid="stForm"] button[kind$="Submit"]').all_inner_texts() == ["Dismiss"]
    with tab.page.expect_download() as download:
        button = tab.page.get_by_role("button", name="Download a post-mortem")
        button.hover()
        tab.page.mouse.down()
        before = tab.page.get_attribute(".sw-file", "data-content")
        wait_for(lambda: tab.page.get_attribute(".sw-file", "data-content") != before, "a refresh during the click")
        button.hover()
        tab.page.mouse.up()
    assert "rank 1 is stopped" in download.value.path().read_text()
    reason.click()
    detector.kill()
    assert tab.shows("Cannot reach the detector")
    tab.page.keyboard.type("et")
    assert reason.input_value() == "not yet"


def test_job_has_live_stacks_and_a_trace_and_its_hang_keeps_both_through_restarts(bench, tab):
    detector = bench.detector()
    listen, lingering = detector.url.removeprefix("http://"), line_of("losses.py", "lingering")
    job = bench.job("losses.py", "one_lingers", steps=999, fault_step=8, seconds=600)
    run = bench.run(*job, env=SHORT_LIMITS | {"STALLWATCH_JOB": "pretrain"}, flags=("--detector", detector.url))
    url = explorer(bench, tab, "--state-dir", bench.state).url
    (hang,) = wait_for(lambda: [item for item in served(detector) if item["severity"] == "page"], "the page")
    tab.open(f"{url}/jobs").page.get_by_role("link", name="pretrain", exact=True).click()

    def has_stacks():
        tab.page.get_by_role("button", name="Ask again").click()
        return f"running at {lingering} in prepare" in tab.settle().text

    wait_for(has_stacks, "the stacks")
    assert 1 in checked_events(tab.download("Download the trace"))
    page = f"{url}/?incident={hang['id']}"
    wait_for(lambda: f"{lingering} prepare" in tab.open(page, charts=1).text, "the incident's stack")
    detector.kill()
    detector = bench.detector(listen)
    wait_for(lambda: [row for row in served(detector, "overview")["jobs"] if row["watched_ranks"] == 3], "the job")
    run.popen.terminate()
    wait_for(lambda: [item for item in served(detector) if item["id"] == hang["id"] and item["resolved_at"]], "its end")
    assert tab.open(page).shows("rank 1 (culprit)")  # the browser lays out the graph after the other charts
    assert f"{lingering} prepare" in tab.text
    assert 1 in checked_events(tab.download("Download the trace"))
    assert "ended at" in tab.open(f"{url}/jobs?job=pretrain").text
