"""The other detectors of a bus repeat the leader's series, which no shipped query may count twice."""

import pytest

from stallwatch.dashboards.grafana import copies


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("sum(stallwatch_node_blind)", 'sum(stallwatch_node_blind{relayed=""})'),
        (
            'sum(stallwatch_open_incidents{severity="page"})',
            'sum(stallwatch_open_incidents{severity="page",relayed=""})',
        ),
        ("rate(stallwatch_job_gpu_seconds_total{}[5m])", 'rate(stallwatch_job_gpu_seconds_total{relayed=""}[5m])'),
        (
            "stallwatch_actions + stallwatch_actions_paused",
            'stallwatch_actions{relayed=""} + stallwatch_actions_paused{relayed=""}',
        ),
        ("stallwatch_detector_active or stallwatch_rank_up", "stallwatch_detector_active or stallwatch_rank_up"),
    ],
)
def test_fleets_series_are_taken_from_the_leader_alone(query, expected):
    assert copies.without_copies(query) == expected
