"""Kubernetes: cordon and taint the node, then evict every pod of the job, for its controller to make again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx2
from lightkube import ApiError, Client, ConfigError
from lightkube.models.meta_v1 import DeleteOptions, ObjectMeta, Preconditions
from lightkube.resources.batch_v1 import Job
from lightkube.resources.core_v1 import Node, Pod
from lightkube.resources.policy_v1 import PodDisruptionBudget
from lightkube.types import PatchType

from stallwatch import wording
from stallwatch.errors import StallwatchError
from stallwatch.settings import Settings

from ..records import Intervention
from . import pods as choosing
from .base import BackendError, Cordon, Stop

TAINT = "stallwatch/evicted"
CORDONED = "stallwatch/cordoned"  # an annotation: `unschedulable` itself does not say who set it


class Kubernetes:
    def __init__(self, settings: Settings) -> None:
        try:
            self._client: Any = Client(timeout=httpx2.Timeout(10.0))
        except (ConfigError, OSError, ValueError) as error:
            raise StallwatchError(f"the kubernetes back end finds no cluster; set KUBECONFIG ({error})") from None

    def cordon(self, work: Intervention) -> Cordon:
        for name in work.nodes:
            with _asking(f"cordon {name}"):
                node = self._node(name)
                taints = [taint.to_dict() for taint in node.spec.taints or ()]
                if not any(taint["key"] == TAINT for taint in taints):
                    taints.append({"key": TAINT, "value": work.incident.id, "effect": "NoSchedule"})
                mark = {} if node.spec.unschedulable else {CORDONED: work.incident.id}
                self._patch(node, mark, {"taints": taints, "unschedulable": True})
        return Cordon(f"Cordoned and tainted {wording.names(work.nodes)}.")

    def locate(self, work: Intervention) -> list[str]:
        with _asking("list the job's pods"):
            nearby = [
                pod
                for name in work.nodes or work.job_nodes[:1]
                for pod in self._client.list(Pod, namespace="*", fields={"spec.nodeName": _checked(name)})
            ]
            found = choosing.ranks_among(nearby, work)
            if not found and not work.is_running:
                return []
            if not found:
                raise BackendError(f"no pod on {wording.names(work.nodes)} is one of {work.job}")
            everyone = list(self._client.list(Pod, namespace=found[0].metadata.namespace))
        return [choosing.key_of(pod) for pod in choosing.whole_job(found, everyone, work)]

    def restart(self, work: Intervention) -> Stop:
        if not work.targets:
            return Stop("No pod of the job is left on the node.")
        pods = self._remaining(work)
        # Half a job is a hung job, so nothing is evicted unless all of it may be.
        self._check_budgets(pods)
        for is_trial in (True, False):
            for pod in pods:
                self._evict(pod, is_trial)
        return Stop(f"Evicted the job's {wording.count(len(work.targets), 'pod')}.")

    def halt(self, work: Intervention) -> str:
        if not work.targets:
            raise BackendError(f"no pod of {work.job} is found")
        namespace = work.targets[0].split("/")[0]
        names = {owner.name for pod in self._remaining(work) if (owner := choosing.controller_of(pod)).kind == "Job"}
        if not names:
            raise BackendError("only a batch Job can be suspended")
        for name in names:
            with _asking(f"suspend Job {name}"):
                self._client.patch(
                    Job, name, {"spec": {"suspend": True}}, namespace=namespace, patch_type=PatchType.MERGE
                )
        return f"Suspended Job {wording.names(sorted(names))}."

    def release(self, work: Intervention, node: str) -> str:
        with _asking(f"release {node}"):
            try:
                found = self._node(node)
            except (ApiError, BackendError) as error:
                if isinstance(error, ApiError) and error.status.code != 404:
                    raise
                return f"There is no node {node}."
            is_ours = CORDONED in (found.metadata.annotations or {})
            taints = [taint.to_dict() for taint in found.spec.taints or () if taint.key != TAINT]
            self._patch(found, {CORDONED: None}, {"taints": taints} | ({"unschedulable": False} if is_ours else {}))
        stays = found.spec.unschedulable and not is_ours
        return f"Removed the taint of {node}. Somebody else's cordon stays." if stays else f"Released {node}."

    def _node(self, name: str) -> Any:
        return self._client.get(Node, _checked(name))

    def _patch(self, node: Any, annotations: Any, spec: Any) -> None:
        # A patch replaces the whole list of taints. With the version, it fails if somebody has changed them.
        metadata = {"resourceVersion": node.metadata.resourceVersion, "annotations": annotations}
        self._client.patch(Node, node.metadata.name, {"metadata": metadata, "spec": spec}, patch_type=PatchType.MERGE)

    def _remaining(self, work: Intervention) -> list[Any]:
        targets = set(work.targets or ())
        with _asking("list the job's pods"):
            pods = self._client.list(Pod, namespace=min(targets).split("/")[0])
            return [pod for pod in pods if choosing.key_of(pod) in targets and choosing.is_active(pod)]

    def _check_budgets(self, pods: list[Any]) -> None:
        with _asking("list disruption budgets"):
            try:
                budgets = (
                    list(self._client.list(PodDisruptionBudget, namespace=pods[0].metadata.namespace)) if pods else []
                )
            except ApiError as error:
                if error.status.code != 403:
                    raise
                return  # the evictions themselves still respect them
        for budget in budgets:
            needed = sum(choosing.is_ready(pod) and choosing.selects(budget.spec.selector, pod) for pod in pods)
            allowed = budget.status.disruptionsAllowed or 0 if budget.status else 0
            if needed > allowed:
                name = budget.metadata.name
                raise BackendError(f"the disruption budget {name} allows {allowed} of the {needed} pods to go")

    def _evict(self, pod: Any, is_trial: bool) -> None:
        name, namespace = pod.metadata.name, pod.metadata.namespace
        options = DeleteOptions(preconditions=Preconditions(uid=pod.metadata.uid), dryRun=["All"] if is_trial else None)
        eviction = Pod.Eviction(metadata=ObjectMeta(name=name, namespace=namespace), deleteOptions=options)
        with _asking(f"evict pod {name}"):
            try:
                self._client.create(eviction, name=name, namespace=namespace)
            except ApiError as error:
                if error.status.code != 404:
                    raise


def _checked(name: str) -> str:
    if not choosing.NAME.match(name):
        raise BackendError(f"{name!r} is not the name of a Kubernetes node")
    return name


@contextmanager
def _asking(what: str) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise BackendError(f"Kubernetes refused to {what}: {error.status.message}") from error
    except (httpx2.HTTPError, ConfigError, OSError) as error:
        raise BackendError(f"Kubernetes did not answer the call to {what}: {error}") from error
