"""A model of how Ray allocates GPUs to the bundles of a placement group.

Ray selects a node by the sum of its free GPU fractions, but the node allocates per device: a
fraction takes the fullest device that has room, and a larger request takes entirely free devices.
A group that fits the sum but not the devices stays pending indefinitely.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

_UNITS_PER_GPU = 10_000  # the resolution of Ray's fixed-point resource quantities
_Node = list[int]  # the free units of each device


def find_reservable_nodes(
    gpu_counts: Mapping[str, int], gpu_share: float, trial_bundles: Sequence[float]
) -> list[str]:
    """Return the IDs of the nodes on which `gpu_share` can be held without blocking a trial.

    The trial's placement strategy is unknown, so every feasible one must remain feasible.
    """
    bundles = [round(bundle * _UNITS_PER_GPU) for bundle in trial_bundles if bundle]
    counts = [count for count in gpu_counts.values() if count]
    nodes = [[_UNITS_PER_GPU] * count for count in counts]
    required_strategies = _find_feasible_strategies(bundles, nodes)
    reservable_counts = set()
    for count in set(counts):  # nodes with equal GPU counts are interchangeable
        remaining = [list(node) for node in nodes]
        remaining[counts.index(count)][0] -= round(gpu_share * _UNITS_PER_GPU)
        strategies = _find_feasible_strategies(bundles, remaining)
        if strategies and strategies >= required_strategies:
            reservable_counts.add(count)
    return [node_id for node_id, count in gpu_counts.items() if count in reservable_counts]


def _find_feasible_strategies(bundles: list[int], nodes: list[_Node]) -> set[str]:
    nodes = sorted(nodes, key=sum, reverse=True)
    pairs = zip(sorted(bundles, reverse=True), nodes, strict=False)
    is_feasible = {
        "PACK": _can_pack(bundles, nodes),
        "STRICT_PACK": any(_can_allocate(bundles, node) for node in nodes),
        "STRICT_SPREAD": len(bundles) <= len(nodes)
        and all(_can_allocate([bundle], node) for bundle, node in pairs),
    }
    return {strategy for strategy, value in is_feasible.items() if value}


def _can_pack(bundles: list[int], nodes: list[_Node]) -> bool:
    """Return whether the bundles fit if each node takes all that its sum admits, largest first."""
    unplaced = sorted(range(len(bundles)), key=lambda index: -bundles[index])
    for node in nodes:
        free_units, assigned = sum(node), set()
        for index in unplaced:
            if bundles[index] <= free_units:
                free_units -= bundles[index]
                assigned.add(index)
        if not _can_allocate([bundles[index] for index in sorted(assigned)], node):
            return False
        unplaced = [index for index in unplaced if index not in assigned]
    return not unplaced


def _can_allocate(bundles: list[int], node: _Node) -> bool:
    """Return whether the node's devices hold the bundles when they are allocated in order."""
    free_units = list(node)
    for bundle in bundles:
        request = min(bundle, _UNITS_PER_GPU)
        for _ in range(bundle // request):
            best_fit = min((units for units in free_units if units >= request), default=None)
            if best_fit is None:
                return False
            free_units[free_units.index(best_fit)] -= request
    return True
