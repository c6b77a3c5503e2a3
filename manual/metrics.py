"""The metrics, from their catalogue."""

from collections.abc import Collection, Mapping, Sequence

from stallwatch.metrics import DETECTOR_METRICS, EXPORTER_METRICS, Metric

from .counterparts import DCGM, NODE_EXPORTER
from .markdown import codes, described, table


def parts() -> dict[str, str]:
    gpus = [metric for metric in EXPORTER_METRICS if metric.name.startswith("stallwatch_gpu_")]
    ports = [metric for metric in EXPORTER_METRICS if metric.name.startswith("stallwatch_infiniband_")]
    ranks = [metric for metric in EXPORTER_METRICS if "rank" in metric.labels]
    return {
        "gpus": _beside(gpus, {"gpu_uuid"}, "stallwatch_gpu_", "DCGM_FI_DEV_", DCGM),
        "ports": _beside(ports, {"device", "port"}, "stallwatch_infiniband_", "node_infiniband_", NODE_EXPORTER),
        "ranks": _alone(ranks, {"training_job", "rank"}),
        "exporter": _alone([metric for metric in EXPORTER_METRICS if metric not in (*gpus, *ports, *ranks)]),
        "detector": _alone(DETECTOR_METRICS),
    }


def _alone(metrics: Sequence[Metric], common: Collection[str] = ()) -> str:
    return table(("Metric", "Other labels" if common else "Labels", "Meaning"), (_row(m, common) for m in metrics))


def _beside(metrics: Sequence[Metric], common: set[str], ours: str, theirs: str, names: Mapping[str, str]) -> str:
    if stale := names.keys() - {metric.name.removeprefix(ours) for metric in metrics}:
        raise ValueError(f"counterparts.py names metrics that are gone: {sorted(stale)}")
    rows = ((*_row(metric, common), names.get(metric.name.removeprefix(ours), "")) for metric in metrics)
    return table(("Metric", "Other labels", "Meaning", f"`{theirs}`"), rows)


def _row(metric: Metric, common: Collection[str]) -> tuple[str, str, str]:
    meaning = "A histogram. " * (metric.type == "histogram") + described(metric.name, metric.help)
    return f"`{metric.name}`", codes(label for label in metric.labels if label not in common), meaning
