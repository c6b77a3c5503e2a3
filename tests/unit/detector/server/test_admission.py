"""What a node's or a job's reports can bring about in `auto`. The cluster is simulated."""

import pytest
from msgspec.structs import replace

from stallwatch.config.settings import Settings
from stallwatch.detector.server.auth.admission import Admission, for_sender
from stallwatch.detector.server.status import monitoring_status
from stallwatch.detector.state.registry import JobRegistry
from stallwatch.devices.status import Fault, Grade, Symptom
from stallwatch.exporters.push.compact import Compactor
from stallwatch.protocol.batch import ExceptionInfo, ExitInfo, Network, SchedulerIdentity
from stallwatch.protocol.tokens import Principal
from tests.support.acting_cluster import Acting
from tests.support.cluster import ECC, HOT, Cluster
from tests.support.model import batch, report, waiting

MALLORY = Principal("job", "mallory")


class Guarded(Acting):
    """Each node has its own token, and the job is ada's. `tamper` sees each of node-0's batches first."""

    def __init__(self, folder, nodes=4, is_compact=False):
        super().__init__(folder, nodes=nodes, warm_up_seconds=0)
        self._admission, self._take = Admission(Settings(), self.pipeline.registry), self.pipeline.ingest
        self.pipeline.ingest, self.tamper, self.replies = self._from_node, lambda sent: sent, []
        self._is_compact = is_compact
        self.train(12)

    def send(self, sent, principal):
        sent = Compactor().compact(sent) if self._is_compact else sent
        self.replies.append(for_sender(self._take(self._admission.admit(sent, principal, self.now), 0.0, self.now)))

    def jobs(self):
        return {job.job: (job.state, job.watched_ranks) for job in monitoring_status(self.pipeline, self.now).jobs}

    def _from_node(self, sent, delay, now):
        sent = replace(sent, ranks=[claiming(item, labels={"user": "ada"}) for item in sent.ranks])
        self.send(self.tamper(sent) if sent.node == "node-0" else sent, Principal("node", sent.node))


def claiming(item, **identity):
    return replace(item, identity=replace(item.identity, **identity))


def as_run(reports, node="node-1", **others):
    return replace(batch(reports, "run-1", **others), node=node)


@pytest.fixture(params=["plain", "compact"])
def cluster(request, tmp_path):
    return Guarded(tmp_path, is_compact=request.param == "compact")


def test_node_gets_itself_evicted(cluster):
    cluster.set_gpu(3, ECC)
    cluster.train(5)
    assert cluster.out == {"node-1"}


def test_node_that_reports_anothers_gpu_and_ranks_as_broken_evicts_only_itself(cluster):
    lost = Fault(Symptom("gpu_lost", Grade.FATAL, "has fallen off the bus", gpu_uuid="GPU-3"), age=1)

    def tamper(sent):
        devices = replace(cluster.nodes[1].devices(cluster.now), faults=[lost], is_site=False, from_files=True)
        return replace(sent, devices=devices, ranks=[claiming(r, node="node-1", gpu_uuid="GPU-3") for r in sent.ranks])

    cluster.tamper = tamper
    cluster.train(5)
    cluster.hang(12, culprit=0, stopped_seconds=9)
    assert {node for action in cluster.controller.action_log.actions for node in action.nodes} == {"node-0"}


@pytest.mark.parametrize("is_own_report", [True, False])
def test_slow_link_is_evicted_on_its_own_nodes_report_and_not_on_anothers_higher_rate(tmp_path, is_own_report):
    cluster = Guarded(tmp_path, nodes=2)
    if is_own_report:
        cluster.nodes[1].set_port(1, rate=12.5e9)
    else:
        cluster.nodes[0].set_port(1, rate=100e9)
    cluster.train(25, transfer=0.08)
    (action,) = cluster.controller.action_log.actions
    assert (action.nodes, action.incident.cause) == (["node-1"], "link_degraded")
    assert (bool(cluster.out), "other nodes' links" in action.waits_for) == (is_own_report, not is_own_report)


def test_job_gives_no_device_evidence_by_readings_or_by_exceptions(cluster):
    made_up = Cluster(2)
    made_up.set_gpu(3, ECC | HOT)
    made_up.idle(2)
    error = ExceptionInfo("RuntimeError", "CUDA error: uncorrectable ECC error encountered")

    def tamper(sent):
        ending = ExitInfo(cluster.now - began, cluster.now - began, 1, raised=error)
        own = claiming(report(0, 1, ending=ending), job="mine", node="node-1", gpu_uuid="GPU-3")
        cluster.send(as_run([own], devices=made_up.nodes[1].devices(made_up.now)), MALLORY)
        return sent

    cluster.tamper, began = tamper, cluster.now
    cluster.train(10)
    assert (cluster.incident.job, cluster.incident.kind, cluster.incident.labels["user"]) == (
        "mine",
        "crash",
        "mallory",
    )
    assert cluster.pipeline.registry.hardware.nodes["node-1"].faults == []
    assert cluster.controller.action_log.actions == []


@pytest.mark.parametrize("through", ["its token", "its node's exporter"])
def test_job_with_the_names_of_anothers_job_and_rings_does_not_touch_it(cluster, through):
    def tamper(sent):
        seconds = 5 + cluster.now - began
        hung = [report(1, 8, idle=seconds, stopped_seconds=seconds), waiting(0, 8, seconds)]
        hung = [replace(item, ring=f"ring-0-{item.identity.rank}", network=Network()) for item in hung]
        if through == "its token":
            cluster.send(
                as_run([claiming(r, labels={"user": "ada"}, seat=SchedulerIdentity(user="ada")) for r in hung]), MALLORY
            )
            return sent
        return replace(sent, ranks=[*sent.ranks, *(claiming(item, labels={"user": "mallory"}) for item in hung)])

    cluster.tamper, began = tamper, cluster.now
    cluster.train(15)
    assert cluster.jobs() == {"job": ("running", 8), "job (mallory)": ("running", 2)}
    assert {(item.job, item.labels["user"]) for item in cluster.pipeline.incidents()} == {("job (mallory)", "mallory")}
    seats = [view.report.identity.seat for view in cluster.pipeline.registry.attempts[1].job.ranks.values()]
    assert "ada" not in {seat.user for seat in seats if seat}


def test_runs_last_batch_ends_no_other_users_run_of_that_name(cluster):
    cluster.send(as_run([claiming(report(0, 1), job="other")]), Principal("job", "bob"))
    cluster.send(as_run([], last=True), MALLORY)
    assert sum(name.startswith("run-") for name in cluster.pipeline.registry.exporters) == 1


@pytest.mark.parametrize(
    ("backend", "labels"), [("slurm", {"user": "mallory"}), ("kubernetes", {"namespace": "mallory"})]
)
def test_jobs_token_decides_whose_job_a_scheduler_is_told_that_it_is(backend, labels):
    claim = {"user": "ada", "namespace": "vision"}
    sent = as_run([claiming(report(0, 1), labels=claim, seat=SchedulerIdentity(**claim))])
    (admitted,) = Admission(Settings(backend=backend), JobRegistry()).admit(sent, MALLORY, 0.0).ranks
    assert (admitted.identity.labels, admitted.identity.seat) == (labels, SchedulerIdentity(**labels))


def test_requests_for_stacks_name_the_rings_as_their_exporter_does(cluster):
    cluster.hang(12, culprit=3)
    assert "ring-0-3" in {request.ring for reply in cluster.replies for request in reply.stack_requests}
