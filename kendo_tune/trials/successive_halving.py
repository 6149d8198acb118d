"""The rung table and the promotion rule of asynchronous successive halving."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from scipy.spatial.distance import cdist

from kendo_tune.trials.accumulator import GapStatistics, ScoreAccumulator
from kendo_tune.trials.history import History
from kendo_tune.trials.objectives import ObjectiveSpec
from kendo_tune.trials.pareto import WORST_SCORE, compute_pareto_ranks, rank_constraint_violations

# Only this many of a rung's latest trials are ranked: Pareto ranking takes quadratic time.
MAX_RUNG_COMPARISONS = 1000


@dataclass
class RungTable:
    """The scores of each trial at each rung that it reached."""

    # Identifies the score columns. Empty until a ParetoScheduler uses the table.
    outcomes: list[str] = field(default_factory=list)
    scores: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # by rung and trial id
    # By trial id, for running trials whose scores no `History` accumulates.
    accumulators: dict[str, ScoreAccumulator] = field(default_factory=dict)
    stopped_trial_ids: set[str] = field(default_factory=set)  # not promoted, or diverged
    gaps: GapStatistics = field(default_factory=GapStatistics)

    def reset(self, outcomes: list[str]) -> None:
        """Discard all trials, and start a table of `outcomes`."""
        self.outcomes = outcomes
        self.scores, self.accumulators, self.stopped_trial_ids = {}, {}, set()
        self.gaps = GapStatistics()

    def get_accumulator(
        self, trial_id: str, objectives: ObjectiveSpec, history: History | None
    ) -> ScoreAccumulator:
        """Return the accumulator to which the scheduler adds the trial's next result.

        If `history` accumulates the same scores, this is a temporary copy of its accumulator,
        because the searcher receives the result after the scheduler and records it then. Pass
        None for a result that `history` will not receive.
        """
        if trial_id not in self.accumulators:
            shared = _find_shared_accumulator(trial_id, objectives, history)
            if shared is not None:
                return shared.copy()
            self.accumulators[trial_id] = ScoreAccumulator()
        return self.accumulators[trial_id]

    def has_trial(self, trial_id: str, objectives: ObjectiveSpec, history: History | None) -> bool:
        """Whether any result of the trial has been accumulated or recorded at a rung."""
        if trial_id in self.accumulators or any(trial_id in rung for rung in self.scores.values()):
            return True
        shared = _find_shared_accumulator(trial_id, objectives, history)
        return shared is not None and bool(shared.series)


def _find_shared_accumulator(
    trial_id: str, objectives: ObjectiveSpec, history: History | None
) -> ScoreAccumulator | None:
    """Return the trial's accumulator in `history`, or None if it has other objectives or no row."""
    if history is None or history.objectives != objectives:
        return None
    row = history.row_by_trial_id.get(trial_id)
    if row is None:
        return None
    return history.accumulators.get(row) or ScoreAccumulator()


def should_promote(
    scores: np.ndarray, stopped: np.ndarray, objectives: ObjectiveSpec, reduction_factor: float
) -> bool:
    """Whether the first of the `(n, Q)` rows is among the best `1 / reduction_factor` of them.

    `stopped` is the `(n,)` mask of the trials that the scheduler has stopped.
    """
    objective_count, lower_bounds = objectives.objective_count, objectives.lower_bounds
    unreported, diverged = np.isnan(scores[0]), np.asarray(np.isneginf(scores).any(1))
    if diverged[0]:
        # If every trial is infinite at this rung, the metric is not defined yet.
        return bool(diverged.all())
    # Outcomes that this trial has not reported get one feasible constant in all rows.
    scores = np.where(unreported, np.fmax(lower_bounds, 0), scores)
    scores[diverged] = np.where(np.isfinite(lower_bounds), -np.inf, WORST_SCORE)
    comparable = ~np.isnan(scores[:, :objective_count]).any(1)
    scores, stopped = scores[comparable], stopped[comparable]
    if len(scores) == 1:
        return True
    violations = rank_constraint_violations(scores, objectives)
    if objective_count == 1 and not violations[0]:
        other_scores = np.where(violations > 0, WORST_SCORE, scores[:, 0])[1:]
        return bool(scores[0, 0] >= np.quantile(other_scores, 1 - 1 / reduction_factor))
    ranks = compute_pareto_ranks(scores[:, :objective_count], violations)
    same_violation = violations == violations[0]
    better = (violations < violations[0]) | (same_violation & (ranks < ranks[0]))
    tied = same_violation & (ranks == ranks[0])
    distances = _compute_neighbour_distances(scores[tied, :objective_count], ~stopped[tied])
    better_count = better.sum() + (distances > distances[0]).sum()
    return bool(better_count < len(scores) / reduction_factor)


def _compute_neighbour_distances(front: np.ndarray, promoted: np.ndarray) -> np.ndarray:
    """Return each row's distance to the nearest other promoted row; infinite for extreme rows.

    Stopped trials are not neighbours, because they will not be on the final front.
    """
    unit = (front - front.min(0)) / np.fmax(np.ptp(front, axis=0), np.finfo(float).tiny)
    distances = cdist(unit, unit[promoted])
    distances[promoted, np.arange(promoted.sum())] = np.inf  # exclude the distance to itself
    is_varying = np.ptp(unit, axis=0) > 0
    is_extreme = promoted & (unit >= unit[promoted].max(0))[:, is_varying].any(1)
    return np.where(is_extreme, np.inf, distances.min(1))
