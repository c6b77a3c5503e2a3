"""Pods' tokens as time passes and the API server fails. tests/live/test_chart.py asks a real one."""

import asyncio
import errno
import functools
import json
from types import SimpleNamespace

import httpx2
import lightkube
import pytest
from starlette.exceptions import HTTPException

from stallwatch.bus.sealing import sender_of
from stallwatch.config.settings import Settings
from stallwatch.detector.server.auth import pods
from stallwatch.detector.server.auth.authenticator import Authenticator
from stallwatch.detector.server.problems import Problems
from stallwatch.errors import StallwatchError
from stallwatch.protocol.tokens import Principal
from tests.support.api import Api as ServedApi

NODE = Principal("node", "n1", is_pod=True)
USER = {"username": "system:serviceaccount:ours:exporter", "extra": {"authentication.kubernetes.io/node-name": ["n1"]}}


class Api:
    def __init__(self):
        self.now, self.asked, self.failure = 0.0, 0, None
        self.status = {"authenticated": True, "audiences": ["stallwatch"], "user": USER}

    async def answer(self, request):
        self.asked += 1
        await asyncio.sleep(0)
        if isinstance(self.failure, Exception):
            raise self.failure
        return self.failure or httpx2.Response(201, json=json.loads(request.content) | {"status": self.status})

    async def principal(self, token):
        return self.tokens.known(token) or await self.tokens.review(token)

    def ask(self, token="a.b.c"):
        return asyncio.run(self.principal(token))


@pytest.fixture
def api(monkeypatch):
    api, models = Api(), lightkube.config.models
    config = lightkube.KubeConfig.from_one(cluster=models.Cluster(server="http://127.0.0.1:1"), user=models.User())
    client = functools.partial(
        lightkube.AsyncClient, config, transport=httpx2.MockTransport(api.answer), trust_env=False
    )
    monkeypatch.setattr(pods, "AsyncClient", client)
    monkeypatch.setattr(pods, "_ANSWER_SECONDS", 60.0)  # real time, of which a busy machine takes much
    monkeypatch.setattr(pods, "time", SimpleNamespace(monotonic=lambda: api.now))
    api.tokens = pods.PodTokens("ours/exporter")
    return api


def test_pods_token_names_its_node_on_the_bus_too(api):
    authenticator = Authenticator(Settings(exporter_account="ours/exporter"), lambda: ("root", ""), is_local=False)
    token = "eyJhbGciOiJ9.e30.c2ln"
    assert asyncio.run(authenticator.bus_sender(sender_of(token))) == (NODE, token)
    api.status = {"user": {}, "error": "invalid bearer token"}
    with pytest.raises(HTTPException, match="this pod's token is refused: Kubernetes says"):
        asyncio.run(authenticator.bus_sender(sender_of(token + "x")))


def test_token_of_a_deleted_pod_ends_within_five_minutes(api):
    assert api.ask() == NODE
    api.now, api.status = 299, {"user": {}, "error": "invalid bearer token"}
    assert (api.ask(), api.asked) == (NODE, 1)
    api.now = 301
    assert api.ask() == "Kubernetes says: invalid bearer token"
    api.failure = httpx2.ConnectError("refused")
    with pytest.raises(StallwatchError):
        api.ask()


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (httpx2.ReadTimeout("late"), "no answer within"),
        (httpx2.Response(200, text="<html>"), "not a TokenReview"),
        (httpx2.Response(200, json={"spec": {}}), "not a TokenReview"),
        (httpx2.Response(200, json=[]), "not a TokenReview"),
        (httpx2.Response(502, text="bad gateway"), "bad gateway"),
        (httpx2.Response(403, json={"kind": "Status", "code": 403, "message": "it is forbidden"}), "it is forbidden"),
        (lightkube.ConfigError("no token file"), "no token file"),
    ],
)
def test_known_token_outlasts_an_outage_for_an_hour_and_a_new_one_must_wait(api, failure, message):
    api.ask()
    api.now, api.failure = 3000, failure
    assert api.ask() == NODE
    with pytest.raises(StallwatchError, match=message):
        api.ask("d.e.f")
    api.now = 3601
    with pytest.raises(StallwatchError, match=message):
        api.ask()
    api.now, api.failure = 3610, None
    assert api.ask() == NODE


def test_fleet_does_not_queue_behind_the_timeouts_of_an_outage(api):
    async def twice():
        many = [f"a.b.{number}" for number in range(200)]
        await asyncio.gather(*map(api.principal, many))
        api.now, api.asked, api.failure = 400, 0, httpx2.ReadTimeout("late")
        return await asyncio.gather(*map(api.principal, many))

    assert asyncio.run(twice()) == [NODE] * 200
    assert api.asked <= 16


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"audiences": ["other"]}, "not for the audience stallwatch"),
        ({"audiences": None}, "not for the audience stallwatch"),
        ({"user": {"username": "kim"}}, "not of a service account"),
        ({"user": {"username": USER["username"]}}, "names no node"),
        ({"authenticated": False, "error": "token has\nexpired"}, "token has expired"),
    ],
)
def test_refused_token_gets_the_reason_which_is_logged_once(api, caplog, change, reason):
    api.status |= change
    answers = [api.ask() for _ in range(20)]
    assert reason in answers[0] and api.tokens.known("a.b.c") is None
    assert caplog.messages == [f"a pod's token is refused: {answers[0]}"]


def test_refused_pod_gets_status_401_with_the_reason(api, tmp_path):
    api.status |= {"audiences": ["other"]}
    answer = ServedApi(tmp_path, exporter_account="ours/exporter").send("a.b.c")
    expected = {"error": "this pod's token is refused: it is not for the audience stallwatch"}
    assert (answer.status_code, answer.json()) == (401, expected)


def test_outage_is_logged_once_for_each_reason_and_shown_until_it_ends(api, caplog):
    problems = Problems()
    api.tokens.show_problems_in(problems)
    no_route = httpx2.ConnectError("All connection attempts failed")
    no_route.__cause__ = OSError(errno.ENETUNREACH, "Connect call failed")
    for api.failure, reason in ((no_route, "Network is unreachable"), (httpx2.Response(403, text="no"), "403 no")):
        for _ in range(50):
            api.now += 2
            with pytest.raises(StallwatchError, match=reason):
                api.ask()
            api.now += 4
        assert problems.messages() == caplog.messages[-1:]
        assert reason in caplog.messages[-1]
    api.now, api.failure = api.now + 6, None
    assert (api.ask(), problems.messages()) == (NODE, [])
    assert caplog.messages[2:] == ["the Kubernetes API server at http://127.0.0.1:1 checks pods' tokens again"]


def test_status_has_the_latest_reason_when_the_log_does_not_repeat_it(api, caplog):
    problems = Problems()
    api.tokens.show_problems_in(problems)
    for reason in ("refused", "reset", "refused"):
        api.now, api.failure = api.now + 6, httpx2.ConnectError(reason)
        with pytest.raises(StallwatchError):
            api.ask()
        assert [reason in message for message in problems.messages()] == [True]
    assert len(caplog.messages) == 2


def test_standby_that_takes_over_shows_the_outage_that_it_has_met(api):
    api.failure, problems = httpx2.ReadTimeout("late"), Problems()
    with pytest.raises(StallwatchError):
        api.ask()
    api.tokens.show_problems_in(problems)
    assert ["no answer within" in message for message in problems.messages()] == [True]


def test_memory_and_the_size_of_a_review_are_bounded(api, monkeypatch):
    monkeypatch.setattr(pods, "_MAX_TOKENS", 2)
    assert [api.ask(token) for token in ("a.b.1", "a.b.2", "a.b.3", "a.b." + "c" * 9000)] == [NODE] * 3 + [
        "it is too long"
    ]
    assert [api.tokens.known(token) for token in ("a.b.1", "a.b.2", "a.b.3")] == [None, NODE, NODE]
