"""The import rules of docs/architecture.md."""

import ast
import sys
from collections import Counter

import pytest

from tests.support.imports import imports, offences
from tests.support.rigs import ROOT

COMPONENTS = ("trainer_hooks", "exporters", "detector", "dashboards", "launcher")
DETECTOR_LAYERS = (
    ("log_signatures", "scrubbing", "tuning"),
    ("state",),
    ("analysis",),
    ("incidents",),
    ("evidence", "remediation", "runs"),
    ("jobs",),
    ("notify", "pipeline", "shares"),
    ("store",),
    ("server", "offline"),
    ("cli",),
)
SOURCE = [path for folder in ("stallwatch", *COMPONENTS) for path in (ROOT / folder).rglob("*.py")]


@pytest.mark.parametrize("folder", ["stallwatch", *COMPONENTS])
def test_components_never_import_each_other(folder):
    forbidden = (*(f"stallwatch.{other}." for other in COMPONENTS if other != folder), *(f"{c}." for c in COMPONENTS))
    found = offences((ROOT / folder).rglob("*.py"), lambda name: not f"{name}.".startswith(forbidden))
    # Those scripts are a user's jobs, in processes of their own. Nothing imports them.
    jobs = [f"launcher/demo/jobs/{name}.py: stallwatch.trainer_hooks.Checkpointer" for name in ("evict", "rescue")]
    assert sorted(found) == jobs * (folder == "launcher")


def test_hooks_need_only_the_standard_library_and_torch():
    def is_allowed(name):
        own = name.startswith(tuple(f"stallwatch.{module}" for module in (*modules, "rescue", "trainer_hooks")))
        return own or name.partition(".")[0] in {*sys.stdlib_module_names, "torch"}

    modules = ("ring", "kernel_calls", "nccl_environment", "scrubbing", "__init__")
    shared = (ROOT / "stallwatch" / f"{module}.py" for module in modules)
    paths = [*(ROOT / "trainer_hooks").rglob("*.py"), *(ROOT / "stallwatch/rescue").glob("*.py"), *shared]
    assert sorted(offences(paths, is_allowed)) == [
        "trainer_hooks/huggingface.py: transformers.Trainer",
        "trainer_hooks/huggingface.py: transformers.TrainerCallback",
        "trainer_hooks/lightning.py: lightning.pytorch.Callback",
        "trainer_hooks/lightning.py: pytorch_lightning.Callback",
    ]


def test_analysis_reads_no_clock_and_does_no_io():
    impure = {"time", "datetime", "os", "pathlib", "socket", "httpx", "sqlalchemy", "random"}
    paths = [
        path
        for name in ("detector/state", "detector/analysis", "stallwatch/devices")
        for path in (ROOT / name).rglob("*.py")
    ]
    assert offences(paths, lambda name: name.partition(".")[0] not in impure) == []


def test_detector_packages_import_only_earlier_layers():
    layer_of = {name: number for number, names in enumerate(DETECTOR_LAYERS) for name in names}
    found = []
    for path in set((ROOT / "detector").rglob("*.py")) - {ROOT / "detector/__init__.py"}:
        own = path.relative_to(ROOT / "detector").parts[0].removesuffix(".py")
        used = {name.split(".")[2] for name in imports(path) if name.startswith("stallwatch.detector.")} - {own}
        found += [f"{path.relative_to(ROOT)}: {name}" for name in used if layer_of[name] >= layer_of[own]]
    assert found == []


@pytest.mark.parametrize(("folder", "most"), [("detector", 4), ("stallwatch", 14)])
def test_few_files_lie_outside_packages(folder, most):
    assert len(list((ROOT / folder).glob("*.py"))) <= most


def test_each_class_name_stands_once():
    nodes = (node for path in SOURCE for node in ast.walk(ast.parse(path.read_text())))
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    # The manual shows that name for both Lightning and Hugging Face.
    assert {name: count for name, count in counts.items() if count > 1} == {"StallwatchCallback": 2}


def test_no_test_module_imports_another():
    paths = [path for folder in ("tests", "benchmarks") for path in (ROOT / folder).rglob("*.py")]
    assert offences(paths, lambda name: not (name.startswith("tests.") and ".test_" in name)) == []
