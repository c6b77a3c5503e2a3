"""The detector's API, served in the test's own process."""

from functools import partial

import msgspec
from starlette.testclient import TestClient

from stallwatch.config.settings import Settings
from stallwatch.detector.server.api.ingest_routes import active_service, ingest_endpoints
from stallwatch.detector.server.api.node_routes import node_endpoints, node_test_endpoints
from stallwatch.detector.server.api.query_routes import query_endpoints
from stallwatch.detector.server.api.run_routes import run_endpoints
from stallwatch.detector.server.api.server import application
from stallwatch.detector.server.auth.authenticator import Authenticator
from stallwatch.detector.server.auth.root_token import root_token
from stallwatch.detector.server.leader import LeaderElection
from stallwatch.detector.server.metrics import Scrapes
from stallwatch.detector.server.service import Service
from stallwatch.detector.store import Database
from stallwatch.detector.store.lease import NoLease
from tests.support.credentials import ROOT, VIEWER
from tests.support.model import batch


class Api:
    def __init__(self, folder, token=ROOT, is_local=True, **settings):
        settings = Settings(state_dir=folder, token=token, **settings)
        duty = LeaderElection(NoLease(Database(folder)), lambda database, _: Service(settings, database))
        gate, self.service = Authenticator(settings, partial(root_token, settings), is_local), duty.service
        self.app = application(
            [
                *ingest_endpoints(duty, gate, Scrapes("default")),
                *query_endpoints(lambda: active_service(duty).queries, gate),
                *run_endpoints(lambda: active_service(duty).queries),
                *node_endpoints(lambda: active_service(duty).queries),
                *node_test_endpoints(lambda: active_service(duty).queries),
            ],
            gate,
        )
        self._client = TestClient(self.app, base_url="http://127.0.0.1:8747")

    def ask(self, path, token=None, headers=(), **options):
        headers = dict(headers) | ({"Authorization": f"Bearer {token}"} if token else {})
        method = "POST" if {"json", "content"} & options.keys() else "GET"
        return self._client.request(method, path if "/" in path else f"/api/v1/{path}", headers=headers, **options)

    def send(self, token, reports=(), exporter="run-1"):
        return self.ask("batches", token, content=msgspec.msgpack.encode(batch(reports, exporter)))

    def jobs(self, token=VIEWER, **params):
        return [(job["job"], job["watched_ranks"]) for job in self.ask("status", token, params=params).json()["jobs"]]
