"""Who may do what on the bus, and what a wrong address, login or token is told."""

import asyncio
import contextlib
import os

import msgspec
import nats
import pytest

from stallwatch.bus.subjects import Subjects, slot_of
from stallwatch.client import DetectorError
from stallwatch.config.settings import Settings
from stallwatch.exporters.push.bus_client import BusClient
from stallwatch.protocol import tokens
from stallwatch.protocol.batch import BATCH_LIMIT_BYTES, BATCH_VERSION, Batch, RankAnswer
from tests.support.bus import PASSWORDS, Nats
from tests.support.credentials import JOB, NODE, ROOT, VIEWER, make_certificate
from tests.support.rigs import STALLWATCH, free_port, served, wait_for


def encoded(node="n1", version=BATCH_VERSION, **fields):
    return msgspec.msgpack.encode(Batch(version, node, node, os.urandom(4).hex(), 1, [], **fields))


def refusal(url, token, body, **settings):
    """Returns None if the batch is accepted."""
    try:
        with contextlib.closing(BusClient(Settings(bus=url, node="n1", token=token, **settings))) as client:
            client.send_batch(body, 0.0)
    except DetectorError as error:
        return error.status, str(error)
    return None


def detector_on(bench, server, **variables):
    environment = {"STALLWATCH_TOKEN": ROOT} | {f"STALLWATCH_{name}": value for name, value in variables.items()}
    detector = bench.detector(flags=("--bus", server.url()), env=environment)
    wait_for(lambda: refusal(server.url("exporter"), NODE, encoded()) is None, lambda: detector.err)
    return detector


def test_node_reports_only_as_itself_and_within_the_limits(bench):
    server = Nats(bench, has_logins=True)
    detector, url = detector_on(bench, server, REVOKED_TOKENS="node:gone"), server.url("exporter")
    noise = [RankAnswer(1, "ring", os.urandom(3 << 20))]  # more than NATS takes in one message
    assert refusal(url, NODE, encoded(answers=noise)) is None
    for token, body, status, words in [
        (NODE, encoded("n2"), 403, "this is the token of node n1, and the batch is from n2"),
        (NODE, encoded(answers=[RankAnswer(1, "ring", bytes(BATCH_LIMIT_BYTES))]), 413, "the batch is too large"),
        (NODE, b"\xc1 no batch", 400, "malformed batch"),
        (NODE, encoded(version=99), 422, "batch version 99 is unknown"),
        (tokens.mint("another site", "node", "n2"), encoded("n2"), None, "401 wrong or missing token"),
        ("a guess at the detector's own", encoded("n2"), None, "401 wrong or missing token"),
        ("sw1.node._w." + "a" * 43, encoded("n2"), None, "401 wrong or missing token"),
        (None, encoded("n2"), None, "401 wrong or missing token"),
        (tokens.mint(ROOT, "node", "gone"), encoded("gone"), None, "401 this token is revoked"),
        (VIEWER, encoded("n2"), None, "403 this is the token of a viewer"),
        (JOB, encoded("n2"), None, "403 this is the token of a job"),
    ]:
        found = refusal(url, token, body)
        assert found and found[0] == status and words in found[1]
    assert "no detector of the partition west is on the bus" in refusal(url, NODE, encoded(), partition="west")[1]
    assert [node["node"] for node in served(detector, "overview")["nodes"]] == ["n1"]


def test_bus_without_logins_shows_no_token_and_no_batch_and_takes_no_forged_summary(bench):
    server = Nats(bench)
    detector, subjects = detector_on(bench, server), Subjects("default")

    async def listen():
        client, heard = await nats.connect(server.url()), []

        async def keep(message):
            heard.append(message)

        await client.subscribe(">", cb=keep)
        await client.flush()
        assert await asyncio.to_thread(refusal, server.url(), NODE, encoded(blind_spots=["a private text"])) is None
        await client.flush()
        (batch,) = [item for item in heard if item.subject == subjects.batches(slot_of("n1"))]
        inbox = await client.subscribe(f"{subjects.detector_inboxes}.mine")
        await client.publish(subjects.of_leader("summaries"), batch.data, inbox.subject)
        answer = await inbox.next_msg(30)
        await client.close()
        return b"".join(item.data for item in heard), answer.data

    everything, answer = asyncio.run(listen())
    assert not any(text.encode() in everything for text in (ROOT, NODE.rpartition(".")[2], "a private text"))
    assert b"another token" in answer
    assert "n1: a private text" in served(detector, "status")["blind_spots"]


def test_exporters_login_reads_no_batch_and_cannot_reach_the_detectors_subjects(bench):
    server = Nats(bench, has_logins=True)

    async def denials():
        found = []

        async def keep(error):
            found.append(str(error))

        client = await nats.connect(server.url("exporter"), error_cb=keep)
        for subject in ("stallwatch.default.batches.*", "stallwatch.default.detectors.>"):
            await client.subscribe(subject)
        for subject in (
            "stallwatch.default.detectors.api",
            "stallwatch.default.replies.a.1",
            "$KV.stallwatch-default.x",
        ):
            await client.publish(subject, b"")
        for _ in range(2):  # the first ping may overtake what waits to be sent
            await client.flush()
        await client.close()
        return found

    assert ["permissions violation" in text for text in asyncio.run(denials())] == [True] * 5


def test_wrong_address_login_or_certificate_is_named(bench):
    certificate = make_certificate(bench.folder)
    secure, plain = Nats(bench, has_logins=True, certificate=certificate), Nats(bench)
    web, trust = bench.detector().url.replace("http", "nats"), {"tls_ca": certificate[0]}
    for url, settings, words in [
        (f"nats://127.0.0.1:{free_port()}", {}, "nothing answers there"),
        (web, {}, "what answers there is not NATS"),
        (secure.url("exporter", "wrong-pass"), trust, "it refuses this user or password"),
        (f"tls://127.0.0.1:{secure.port}", trust, "it needs a login"),
        (secure.url("exporter"), {}, "its certificate is not trusted"),
        (plain.url().replace("nats:", "tls:"), trust, "it does not offer TLS"),
    ]:
        status, message = refusal(url, NODE, encoded(), **settings)
        assert status is None and words in message and "-pass" not in message
    exporter = bench.exporter(
        "--bus", secure.url("exporter", "wrong-pass"), env={"STALLWATCH_TLS_CA": str(certificate[0])}
    )
    assert exporter.find("(cannot use the bus at .*)").startswith(
        f"cannot use the bus at tls://127.0.0.1:{secure.port}"
    )


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("no JetStream", "start nats-server with -js"),
        ("the exporters' login", "does not allow this user"),
        ("another token", "give all detectors the same STALLWATCH_TOKEN"),
        ("another database", "give all the same --database"),
        ("no URL", "give a URL such as nats://HOST:4222"),
    ],
)
def test_detector_that_cannot_join_says_why_and_ends(bench, case, words):
    server = Nats(bench, has_logins=case == "the exporters' login", flags=() if case == "no JetStream" else ("-js",))
    if case.startswith("another"):
        detector_on(bench, server)
    url = f"exporter:{PASSWORDS['exporter']}@127.0.0.1" if case == "no URL" else server.url("exporter")
    flags = ("--listen=127.0.0.1:0", f"--state-dir={bench.folder}/second", f"--bus={url}")
    second = bench.start(
        STALLWATCH, "detector", *flags, env={"STALLWATCH_TOKEN": ROOT + "x" * (case == "another token")}
    )
    assert second.wait() == 2
    assert words in second.err and "Traceback" not in second.err and "-pass" not in second.err


def test_own_exporter_needs_no_token_on_a_bus_on_loopback(bench):
    server = Nats(bench)
    detector = bench.detector(flags=("--bus", server.url()))
    bench.exporter("--bus", server.url(), env={"STALLWATCH_NODE": "here"})
    wait_for(lambda: [node["node"] for node in served(detector, "overview")["nodes"]] == ["here"], lambda: detector.err)
