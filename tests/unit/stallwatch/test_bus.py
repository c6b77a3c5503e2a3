"""The parts of the bus that need no server."""

import pytest

from stallwatch.bus import sealing
from stallwatch.bus.frames import FrameJoiner, decode_frame, frames_of
from stallwatch.bus.subjects import SLOTS
from stallwatch.config.settings import load_settings
from stallwatch.detector.server.bus.presence import slots_of
from stallwatch.errors import StallwatchError
from stallwatch.process.supervision import without_secrets
from tests.support.credentials import NODE, ROOT


def test_sealed_message_opens_only_whole_with_its_token_and_for_its_purpose():
    message = sealing.sealed(b"body" * 100, NODE, "request a")
    assert sealing.opened(message, NODE, "request a", 400) == b"body" * 100
    for damaged, token, purpose in [
        (message, ROOT, "request a"),
        (message, None, "request a"),
        (message, NODE, "request b"),
        (message[:-1], NODE, "request a"),
        (b"", NODE, "request a"),
    ]:
        assert sealing.opened(damaged, token, purpose, 400) is None
    with pytest.raises(sealing.TooLargeError):
        sealing.opened(message, NODE, "request a", 399)


def test_only_a_pods_token_is_sent_as_it_is():
    senders = [sealing.sender_of(token) for token in (NODE, ROOT, "own.with.dots", "eyJhbGciOiJ9.e30.c2ln", None)]
    assert senders == ["sw1.node.bjE", "root", "root", "eyJhbGciOiJ9.e30.c2ln", ""]


def test_frames_are_joined_and_unfinished_messages_take_bounded_memory():
    data, joiner = bytes(range(256)) * 1000, FrameJoiner(600_000)
    encoded = list(frames_of(data, 100_000))
    frames = list(map(decode_frame, encoded))
    assert max(map(len, encoded)) <= 100_000
    assert [joiner.add("whole", frame) for frame in frames] == [*[None] * (len(frames) - 1), data]
    assert not any(joiner.add("with a gap", frame) for frame in (frames[0], *frames[2:]))
    for number in range(100):
        joiner.add(f"begun {number}", frames[0])
    assert [joiner.add("begun 99", frame) for frame in frames[1:]][-1] == data
    assert not any(joiner.add("begun 0", frame) for frame in frames[1:])


def test_each_slot_has_one_detector_and_only_those_of_a_lost_one_move():
    names = [f"head-{number}" for number in range(8)]
    before = {name: slots_of(name, names) for name in names}
    assert sorted(slot for own in before.values() for slot in own) == list(range(SLOTS))
    assert max(map(len, before.values())) < 1.5 * SLOTS / 8
    assert all(before[name] <= slots_of(name, names[1:]) for name in names[1:])


@pytest.mark.parametrize("url", ["user:hunter2@host:4222", "http://user:hunter2@host", "nats://user:hun/ter2@host:1"])
def test_bad_address_is_refused_without_its_password(url):
    with pytest.raises(StallwatchError, match="bus: give a URL such as nats://") as refusal:
        load_settings(bus=url)
    assert "ter2" not in str(refusal.value)


def test_job_does_not_inherit_the_login():
    assert without_secrets({"STALLWATCH_BUS": "nats://a:b@c", "STALLWATCH_BUS_PASSWORD": "b"}) == {}
