"""The chart on a cluster with real kubelets, and the example Job beside it."""

import contextlib
import sysconfig

import httpx
import yaml

from tests.deploy.cluster import named
from tests.deploy.images import NATS, STALLWATCH, TORCH_FOLDER, TRAINING
from tests.deploy.worker import is_ready
from tests.support.rigs import PLAIN_HTTP, ROOT, wait_for

_TORCH = sysconfig.get_path("purelib")


class Installation:
    """A cluster with the chart installed in `auto` mode."""

    def __init__(self, cluster, folder, has_bus):
        self.cluster, self.has_bus, self.pod_count = cluster, has_bus, 5 if has_bus else 4
        cluster.add_namespace("stallwatch", "privileged")
        cluster.add_volume("stallwatch", "stallwatch-state", shared_folder(folder / "state"))
        bus = ["bus.enabled=true", f"bus.image={NATS}"] if has_bus else []
        cluster.install(f"image.name={STALLWATCH}", "mode=auto", "exporter.runtimeClassName=nvidia", *bus)
        self.wait_for(lambda: [is_ready(pod) for pod in cluster.pods("stallwatch")] == [True] * self.pod_count)
        self._headers = {"Authorization": f"Bearer {self.sw('token', 'viewer', 'test').strip()}"}
        self.wait_for(lambda: len(self.ask("overview")["nodes"]) == len(cluster.workers))

    def sw(self, *arguments):
        """Run the `sw` of docs/kubernetes.md."""
        return self.cluster.kubectl("-n", "stallwatch", "exec", "stallwatch-detector-0", "--", "stallwatch", *arguments)

    def get(self, component, port, path):
        pod = next(pod for pod in self.cluster.pods("stallwatch") if component in pod["metadata"]["name"])
        url = f"http://{pod['status']['podIP']}:{port}{path}"
        return httpx.get(url, headers=self._headers, timeout=30, **PLAIN_HTTP).raise_for_status()

    def ask(self, route):
        return self.get("detector", 8747, f"/api/v1/{route}").json()

    def wait_for(self, condition):
        return wait_for(condition, self.cluster.explain, seconds=240)

    def node(self, name):
        """Return whether it is cordoned, and its taints."""
        spec = self.cluster.call("GET", f"/api/v1/nodes/{name}")["spec"]
        return spec.get("unschedulable", False), [taint["key"] for taint in spec.get("taints", ())]

    @contextlib.contextmanager
    def job(self, name, folder, *script):
        """Run the example Job in a namespace of that name, and enter once the detector sees it train.

        It has one rank on each node, and `folder` is its /work.
        """
        cluster = self.cluster
        text = (ROOT / "deploy/kubernetes/job.yaml").read_text().replace("per-node=8", "per-node=1")
        text = text.replace("image: stallwatch", f"image: {STALLWATCH}").replace(
            "image: training", f"image: {TRAINING}"
        )
        service, job = yaml.safe_load_all(text)
        pod = job["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        container["command"][-1:] = script
        # The script names its stand-in GPU after the node.
        container["env"].append({"name": "STALLWATCH_NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}})
        cluster.add_namespace(name, "baseline")
        self._mount(name, pod, "torch", _TORCH, TORCH_FOLDER)
        self._mount(name, pod, "work", shared_folder(folder), "/work")
        cluster.apply(service, job, namespace=name)
        try:
            self.wait_for(lambda: any(seen["watched_ranks"] == 2 and seen["step"] > 20 for seen in self._jobs()))
            yield
        finally:
            cluster.kubectl("-n", name, "delete", "job", "train")
            cluster.kubectl("-n", name, "delete", "pods", "--all", "--now")
        self.wait_for(lambda: not self._jobs())  # or the next test would take it for its own

    def preflight(self, node):
        """Run deploy/kubernetes/preflight.yaml on a node, and return its log once it has passed.

        A volume gives torch to the base image's Python, as a training image would.
        """
        text = (ROOT / "deploy/kubernetes/preflight.yaml").read_text().replace("nodeName: NODE", f"nodeName: {node}")
        pod = yaml.safe_load(text.replace("stallwatch-on-training", STALLWATCH))
        self._mount("stallwatch", pod["spec"], "preflight-torch", _TORCH, "/usr/local/lib/python3.11/dist-packages")
        self.cluster.apply(pod, namespace="stallwatch")

        def phase():
            return self.cluster.call("GET", "/api/v1/namespaces/stallwatch/pods/preflight")["status"]["phase"]

        self.wait_for(lambda: phase() in ("Succeeded", "Failed"))
        log = self.cluster.kubectl("-n", "stallwatch", "logs", "preflight")
        assert phase() == "Succeeded", log
        return log

    def _mount(self, namespace, pod, claim, source, inside):
        request = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
        self.cluster.add_volume(namespace, claim, source)
        self.cluster.apply(
            {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "spec": request} | named(claim), namespace=namespace
        )
        pod["volumes"].append({"name": claim, "persistentVolumeClaim": {"claimName": claim}})
        pod["containers"][0]["volumeMounts"].append({"name": claim, "mountPath": inside, "readOnly": source == _TORCH})

    def _jobs(self):
        return self.ask("overview")["jobs"]


def shared_folder(path):
    """Kubernetes does not hand a host's folder over to a pod's user."""
    path.mkdir(exist_ok=True)
    path.chmod(0o777)
    return path
