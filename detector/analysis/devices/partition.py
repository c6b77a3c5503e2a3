"""Detects a network partition: nodes that reach the detector, but not each other."""

from dataclasses import replace

from stallwatch.text import format

from ...state.cluster import ClusterState
from ...state.job import JobState, shortened
from ..finding import Finding


def find_partition(finding: Finding, job: JobState, cluster: ClusterState) -> Finding | None:
    """Return the hang as a `partition` if some of the job's nodes cannot reach each other."""
    networks = {
        view.node: view.network
        for view in job.ranks.values()
        if view.network and not job.is_silent(view, cluster.now, cluster.thresholds.silent_seconds)
    }
    owners = {address: node for node, network in networks.items() for address in network.addresses}

    def pairs(are_cut: bool) -> set[frozenset[str]]:
        return {
            frozenset((node, owners[address]))
            for node, network in networks.items()
            for address in (network.unreachable if are_cut else network.reachable)
            if owners.get(address, node) != node
        }

    cut = pairs(are_cut=True)
    if not cut:
        return None
    side_of = {node: {node} for node in networks}
    for first, second in pairs(are_cut=False) - cut:
        if side_of[first] is not side_of[second]:
            small, large = sorted((side_of[first], side_of[second]), key=len)
            large |= small
            side_of |= dict.fromkeys(small, large)
    sides = sorted({id(side): sorted(side) for pair in cut for side in map(side_of.__getitem__, pair)}.values())
    if len(sides) > 1:
        headline = "the network is split between " + " and ".join(f"[{format.names(side, 3)}]" for side in sides[:3])
        lines = shortened(f"Side {number}: {format.names(side, 32)}." for number, side in enumerate(sides, 1))
    else:  # each still reaches the other's neighbours
        paths = sorted(" and ".join(sorted(pair)) for pair in cut)
        headline, lines = f"{paths[0]} cannot reach each other", shortened(f"No path between {path}." for path in paths)
    return replace(
        finding,
        cause="partition",
        owner="infrastructure",
        headline=headline,
        culprits=[],
        evidence=[*lines, "These nodes all report to the detector, but do not answer each other.", *finding.evidence],
        next_steps=["Check the switches, routes and firewall rules between them. No node is at fault."],
    )
