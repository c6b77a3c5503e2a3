"""The Job dashboard. Its charts have the full width, so that they share one time axis."""

from grafana_foundation_sdk.builders.dashboard import Dashboard
from grafana_foundation_sdk.builders.timeseries import Panel

from stallwatch import metrics as m

from . import panels
from . import recordings as r
from .fleet import open_incidents
from .panels import lines, listing, number, rows, worst

_JOB = '{training_job="$job"}'
_LATE = "Own time per step over the job's median rank. A pipeline's stages differ by design; verdicts allow for that."


def _wide(title: str, meaning: str, queries: dict[str, str], unit: str) -> Panel:
    return lines(title, meaning, queries, unit, span=24, height=6)


def board() -> Dashboard:
    board = panels.board("Job", "One training job.", "?search=${job:percentencode}")
    board.with_variable(panels.choice("job", m.RANK_UP.name, "training_job"))
    loss, age, late = f"avg({m.RANK_LOSS.name}{_JOB})", f"max({m.CHECKPOINT_AGE.name}{_JOB})", r.LATENESS + _JOB
    places = f"max by (rank, node, gpu_uuid) ({m.RANK_INFO.name}{_JOB})"
    power = f"{m.GPU_VALUES['power_watts'].name} and on (gpu_uuid) {places}"
    retransmissions = f"({r.NODE_RETRANSMISSIONS} and on (node) {r.JOB_NODES}{_JOB})"
    figures = (
        number("Step time", "Over the last two minutes.", r.STEP_SECONDS + _JOB, "s", absent="no steps"),
        number("Step", "Of this attempt.", f"max({m.RANK_STEPS.name}{_JOB})", "locale"),
        number("Ranks seen", "Alive, with their hooks on.", f"sum({m.RANK_UP.name}{_JOB})"),
        number("Ranks not seen", "They may be failing.", f"max({m.BLIND_RANKS.name}{_JOB})", alarm="purple"),
        number("Loss", "From record(loss=...), or the Trainer's or Lightning's callback.", loss, absent="not recorded"),
        number("Checkpoint age", "The work that a restart would lose.", age, "s", absent="none known"),
    )
    for panel in (
        *(figure.span(4) for figure in figures),
        _wide("Step time", "A gap is a stall.", {"step": r.STEP_SECONDS + _JOB}, "s"),
        _wide("Loss", "It goes flat when the job stalls.", {"mean of the ranks": loss}, "short"),
        _wide(
            "Retransmissions",
            "On the ports of the job's nodes.",
            {"all nodes": f"sum{retransmissions}", "the worst node": f"max{retransmissions}"},
            "ops",
        ),
        _wide(
            "Idle GPUs",
            "A GPU that waits in a collective reads 100% busy, so this comes from the ranks.",
            {
                "stalled for over 10 s": f"sum({m.RANK_IDLE.name}{_JOB} > bool 10)",
                "waiting for peers, in GPUs' worth": f"sum(1 - {r.OWN_RATIO}{_JOB})",
            },
            "short",
        ),
        rows("Lateness of the 32 latest ranks", _LATE, f"clamp_min({worst(late, 32)}, 0)", "rank {{rank}}", "s"),
        _wide(
            "All-reduce time",
            "The mean of one. If only the upper line rises, a rank is late; if both do, the network is slow.",
            {
                "the rank that waits least": r.ALL_REDUCE_LEAST + _JOB,
                "the rank that waits most": r.ALL_REDUCE_MOST + _JOB,
            },
            "s",
        ),
        _wide(
            "Bus bandwidth",
            "Of the all-reduces, at the rank that waits least. Waiting is in it, so it is a lower bound.",
            {"all-reduce": r.BUS_BANDWIDTH + _JOB},
            "Bps",
        ),
        _wide(
            "Time of each kind of collective", "The mean, with waiting.", {"{{op}}": r.COLLECTIVE_SECONDS + _JOB}, "s"
        ),
        _wide(
            "GPU power",
            "It falls when a GPU waits.",
            {"lowest": f"min({power})", "median": f"quantile(0.5, {power})"},
            "watt",
        ),
        _wide("Checkpoint age", "Training time since the last checkpoint.", {"age": age}, "s"),
        listing(
            "Worst ranks",
            _LATE,
            f"topk(10, {late} * on (rank) group_left (node, gpu_uuid) topk by (rank) (1, {places}))",
            {"rank": "Rank", "node": "Node", "gpu_uuid": "GPU", "Value": "Late by"},
            "s",
            24,
        ),
        open_incidents(_JOB),
    ):
        board.with_panel(panel)
    return board
