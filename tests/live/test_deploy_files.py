"""What can be seen of the chart and the Dockerfile with no server."""

import base64
import json
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import yaml

import stallwatch
from tests.support.control_plane import CHART
from tests.support.rigs import ROOT, STALLWATCH, need, served, wait_for
from tests.support.schedulers import own_network

EVERYTHING = (
    *("mode=auto", "suspendJobs=true", "listenHost=[::]", "image.pullSecrets={pull}", "tls.secret=tls"),
    *("tls.ca=-----BEGIN CERTIFICATE-----", "detector.replicas=2", "detector.databaseSecret=database"),
    *("detector.envSecret=alerts", "detector.tokenSecret=own", "exporter.runtimeClassName=nvidia"),
    *("serviceMonitor.enabled=true", "serviceMonitor.labels.release=site", "prometheusRule.enabled=true"),
    "dashboards.enabled=true",
)


def helm(*arguments, values=()):
    command = [need("helm"), *arguments, CHART, "--kube-version=1.34.0", *(f"--set={value}" for value in values)]
    return subprocess.run(command, capture_output=True, text=True)


def rendered(*values):
    done = helm("template", "stallwatch", values=values)
    assert done.returncode == 0, done.stderr
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(done.stdout) if item}


@pytest.mark.parametrize(
    "values", [(), EVERYTHING, (*EVERYTHING, "bus.enabled=true"), ("explorer.enabled=false", "exporter.kernelLog=")]
)
def test_chart_passes_a_strict_lint(values):
    done = helm("lint", "--strict", values=values)
    assert done.returncode == 0, done.stdout
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == stallwatch.__version__


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ("detector.replicas=2", "needs PostgreSQL"),
        ("mode=automatic", "/mode"),
        ("detector.replica=2", "'replica' not allowed"),
        ("exporter.capabilities={SYS_ADMIN}", "/exporter/capabilities"),
        ("exporter.kernelLog=/dev/kmsg", "/exporter/kernelLog"),
        ("tls.ca=-----BEGIN CERTIFICATE-----", "set tls.secret"),
        ("tls.secret=tls,tls.ca=BEGIN CERTIFICATE BEGIN PRIVATE KEY", "/tls/ca"),
    ],
)
def test_bad_values_are_refused(value, said):
    done = helm("template", values=[value])
    assert (done.returncode, said in done.stderr) == (1, True), done.stderr


def test_rights_grow_with_the_mode():
    def rights(*values):
        rules = rendered(*values)["ClusterRole", "default:stallwatch-detector"]["rules"]
        return {f"{verb} {resource}" for rule in rules for resource in rule["resources"] for verb in rule["verbs"]}

    always = {"create tokenreviews", "get nodes"}
    evicting = always | {"patch nodes", "list pods", "create pods/eviction", "list poddisruptionbudgets"}
    evicting |= {"get jobs", "get jobsets"}
    assert rights("suspendJobs=true") == always
    assert rights("mode=approve") == evicting
    assert rights("mode=auto", "suspendJobs=true") == evicting | {"patch jobs"}


def test_containers_are_confined_and_limited_and_the_exporter_is_sent_no_secret():
    objects = rendered(*EVERYTHING)
    pods = {
        name: item["spec"]["template"]["spec"]
        for (_, name), item in objects.items()
        if "template" in item.get("spec", ())
    }
    added = {}
    for container in [each for pod in pods.values() for each in (*pod.get("initContainers", ()), *pod["containers"])]:
        context = container["securityContext"]
        added[container["name"]] = context["capabilities"].pop("add", [])
        assert context == {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        }
        assert container["resources"]["limits"].keys() == {"cpu", "memory"}
    assert added == {
        "detector": [],
        "token": [],
        "explorer": [],
        "exporter": ["SYS_PTRACE", "DAC_OVERRIDE", "FOWNER", "KILL"],
    }
    assert "secret" not in json.dumps(pods["stallwatch-exporter"])
    assert "Secret" not in {kind for kind, _ in objects}


def test_rules_and_dashboards_are_those_of_the_grafana_folder():
    objects = rendered(*EVERYTHING)
    files = [yaml.safe_load((ROOT / f"grafana/prometheus/{name}.yml").read_text()) for name in ("recordings", "alerts")]
    assert objects["PrometheusRule", "stallwatch-rules"]["spec"]["groups"] == files[0]["groups"] + files[1]["groups"]
    boards = [item["data"] for item in objects.values() if "grafana_dashboard" in item["metadata"]["labels"]]
    paths = sorted((ROOT / "grafana/dashboards").iterdir())
    assert boards == [{f"stallwatch-{path.name}": path.read_text()} for path in paths]
    for name in ("stallwatch-detector", "stallwatch-exporter"):
        monitor, service = objects["ServiceMonitor", name], objects["Service", name]
        (endpoint,) = monitor["spec"]["endpoints"]
        assert monitor["metadata"]["labels"]["release"] == "site"
        assert monitor["spec"]["selector"]["matchLabels"] == service["metadata"]["labels"]
        assert (endpoint["port"], endpoint["honorLabels"]) == (service["spec"]["ports"][0]["name"], True)


def started_on_loopback(bench, commands, variables):
    """Starts NATS, a detector and an exporter with these commands and variables. The exporter must be heard."""

    def here(text):
        text = re.sub(r"@[\w.-]+:4222", "@127.0.0.1:4222", text).replace("=/tmp", f"={bench.folder}")
        return text.replace("/etc/nats/", f"{ROOT}/deploy/")

    own = {name: {key: here(value) for key, value in found.items()} for name, found in variables.items()}
    with own_network():
        bench.start(need(commands[0]), *map(here, commands[1:]), env=own["nats"]).find("(Server is ready)")
        detector = bench.detector(env=own["detector"])
        bench.start(STALLWATCH, "exporter", env=own["exporter"] | {"STALLWATCH_NODE": "n1"})
        wait_for(lambda: served(detector, "overview")["nodes"], lambda: [process.err for process in bench.processes])
    assert "on the bus at nats://127.0.0.1:4222" in detector.err


def test_charts_bus_admits_its_detector_and_exporter_and_no_node_gets_the_detectors_login(bench):
    objects = rendered("bus.enabled=true")
    kinds = {"nats": "Deployment stallwatch-bus", "detector": "StatefulSet stallwatch-detector"}
    kinds["exporter"] = "DaemonSet stallwatch-exporter"
    pods = {name: objects[tuple(key.split())]["spec"]["template"]["spec"] for name, key in kinds.items()}

    def expanded(entries):
        found = {}
        for entry in entries:
            if secret := entry.get("valueFrom", {}).get("secretKeyRef"):
                found[entry["name"]] = base64.b64decode(
                    objects["Secret", secret["name"]]["data"][secret["key"]]
                ).decode()
            elif "BUS" in entry["name"] or "NATS" in entry["name"]:
                found[entry["name"]] = re.sub(r"\$\((\w+)\)", lambda name: found[name[1]], entry["value"])
        return found

    variables = {name: expanded(pod["containers"][0]["env"]) for name, pod in pods.items()}
    assert objects["ConfigMap", "stallwatch-bus"]["data"]["nats.conf"] == (ROOT / "deploy/nats.conf").read_text()
    assert "@stallwatch-bus.default.svc:4222" in variables["exporter"]["STALLWATCH_BUS"]
    assert ("Service", "stallwatch-bus") in objects and "bus-detector" not in json.dumps(pods["exporter"])
    started_on_loopback(bench, pods["nats"]["containers"][0]["command"], variables)
    with_own = rendered("bus.enabled=true", "bus.urlSecret=site-nats")
    assert "site-nats-exporter" in json.dumps(with_own["DaemonSet", "stallwatch-exporter"])
    assert not any(name.startswith("stallwatch-bus") for _, name in with_own)


def test_composes_bus_admits_its_detectors_and_an_exporter(bench):
    files = [f"--file={ROOT}/deploy/{name}" for name in ("compose.yaml", "compose.bus.yaml")]
    command = [need("docker-compose"), *files, "config", "--format=json"]
    assert "NATS_" in subprocess.run(command, capture_output=True, text=True).stderr
    passwords = {"NATS_DETECTOR_PASSWORD": "12e4abc", "NATS_EXPORTER_PASSWORD": "0456def"}
    done = subprocess.run(command, capture_output=True, text=True, env=bench.environment | passwords, check=True)
    services = json.loads(done.stdout)["services"]
    first, *others = (services[name] for name in ("detector", "detector-2", "detector-3"))
    assert others == [{key: value for key, value in first.items() if key != "ports"}] * 2
    variables = {
        "nats": services["nats"]["environment"],
        "detector": {"STALLWATCH_BUS": first["environment"]["STALLWATCH_BUS"]},
        "exporter": {"STALLWATCH_BUS": "nats://exporter:0456def@127.0.0.1:4222"},
    }
    started_on_loopback(bench, services["nats"]["entrypoint"], variables)


def test_what_the_dockerfile_copies_builds_a_whole_wheel(tmp_path):
    dockerfile = (ROOT / "deploy/Dockerfile").read_text()
    let_in = re.findall(r"^!(.+)", (ROOT / "deploy/Dockerfile.dockerignore").read_text(), re.MULTILINE)
    for *sources, target in map(str.split, re.findall(r"^COPY (?!--from)(.+)", dockerfile, re.MULTILINE)):
        for source in sources:
            assert source in let_in
            if (ROOT / source).is_dir():
                shutil.copytree(ROOT / source, tmp_path / target, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(ROOT / source, tmp_path / target)
    build = [sys.executable, "-m", "pip", "--quiet", "wheel", "--no-deps", "--no-build-isolation", "."]
    subprocess.run(build, cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name.removeprefix("stallwatch/") for name in wheel.namelist()}
        metadata = wheel.read(next(name for name in packed if name.endswith("/METADATA"))).decode()
    for folder in re.findall(r'^"stallwatch[\w.]*" = "(\w+)"$', (ROOT / "pyproject.toml").read_text(), re.MULTILINE):
        files = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".css", ".js", ".toml")]
        assert {str(path.relative_to(ROOT)).removeprefix("stallwatch/") for path in files} - packed == set()
    extras = re.search(r'"\.\[(.+)\]"', dockerfile)[1].split(",")
    assert set(extras) <= set(re.findall(r"Provides-Extra: (\w+)", metadata))
