"""Behaviour of CUDA on which the hooks rely. A failure on hardware means that the hooks are wrong."""

import pytest

pytestmark = pytest.mark.gpu


def describe(found):
    return f"the first {'passed' if found['first'] else 'was held up'}; {found['count']} of {found['of']} passed"


def test_event_on_a_fresh_stream_completes_beside_a_long_kernel(probe, figure):
    alone, followed = (probe("streams.fresh_streams", followers) for followers in (0, 100))
    figure("Making 16 streams beside a long kernel", f"{alone['creation_seconds'] * 1000:.1f} ms")
    figure("Events on fresh streams, beside a long kernel", describe(alone))
    figure("The same, with 100 kernels queued behind it", describe(followed))
    # These two are reported and not judged: CUDA promises neither.
    one_queue = probe("streams.fresh_streams", 100, env={"CUDA_DEVICE_MAX_CONNECTIONS": "1"})
    figure("The same, with CUDA_DEVICE_MAX_CONNECTIONS=1", describe(one_queue))
    full = probe("streams.fresh_stream_beside_a_full_queue")
    outcome = f"{'passed' if full['passed'] else 'was held up'}, in {full['seconds'] * 1000:.1f} ms"
    figure("One such event, while a full queue blocks another thread", f"{outcome}, behind {full['launches']} launches")
    assert (alone["first"], followed["first"]) == (True, True)


@pytest.mark.parametrize("call", ["Event.query", "Stream.query"])
def test_relaxed_thread_may_query_during_a_global_capture(probe, call):
    assert probe("captures.call_during_capture", call, "relaxed thread", "global") == {"call": None, "capture": None}


@pytest.mark.parametrize("stream", ["default", "side"])
def test_stream_query_is_true_only_when_the_stream_is_drained(probe, stream):
    assert probe("streams.stream_query", stream) == {"before": True, "busy": False, "drained": True}
