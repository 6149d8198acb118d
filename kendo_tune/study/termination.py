"""Estimate the gain of doubling a search from its own progress, and decide when it ends.

The *value* of a set of trials is its best score or, with several objectives, its hypervolume. The
estimate is the sum of two terms:

- Progress: the mean value gained since several times within the last two doublings.
- Sensitivity: the value that is lost without every second trial. It stays large while the best
  result is isolated, even if that result came first.

No surrogate is used, so the estimate is defined for any searcher, scheduler and metric scale.
"""

from __future__ import annotations

import math

import moocore
import numpy as np

from kendo_tune.acquisition.improvement import infer_reference_point
from kendo_tune.study.settings import ReferencePoint, to_reference_scores
from kendo_tune.trials.history import History, Status
from kendo_tune.trials.objectives import ObjectiveSpec
from kendo_tune.trials.pareto import is_non_dominated

MIN_VALID_TRIALS = 8  # fully trained ones, below which there is no estimate
_PAST_FRACTIONS = 2 ** -np.linspace(0.25, 2, 8)  # of the trial count
_PROGRESS_WEIGHT, _SENSITIVITY_WEIGHT = 0.7, 0.5
# A search may end after a base count of suggestions and more for each parameter, up to a limit.
_BASE_SUGGESTIONS, _SUGGESTIONS_PER_PARAMETER, _MAX_REQUIRED_SUGGESTIONS = 20, 4, 200
_CHECK_INTERVAL_FRACTION = 0.01  # of the suggestions; a large front's hypervolume is expensive


def estimate_doubling_gain(
    history: History, reference_point: ReferencePoint | None = None
) -> float | None:
    """Return the expected gain of as many trials again, or None if the results are too few.

    It is in the metric's units or, with several objectives, a share of the hypervolume.
    """
    objectives, is_valid = history.objectives, history.select_first_repeats(history.valid_mask)
    if (is_valid & history.complete_mask).sum() < MIN_VALID_TRIALS:
        return None
    scores = history.mean_scores[is_valid, : objectives.objective_count]
    if objectives.objective_count == 1:
        reference = None
    elif reference_point is None:
        reference = infer_reference_point(scores[is_non_dominated(scores)], scores)
    else:
        reference = np.array(to_reference_scores(reference_point, objectives))

    def compute_value(subset: np.ndarray) -> float:
        if reference is None:
            return float(subset.max())
        return float(moocore.hypervolume(subset, ref=reference, maximise=True))

    # Failed, stopped and paused trials have used a part of the search too.
    trial_counts = np.cumsum(history["status"] != Status.RUNNING)
    past_counts = np.searchsorted(
        trial_counts[is_valid], np.ceil(trial_counts[-1] * _PAST_FRACTIONS), side="right"
    )
    value = compute_value(scores)
    progress = np.mean([value - compute_value(scores[: max(n, 1)]) for n in past_counts])
    sensitivity = np.mean([value - compute_value(scores[start::2]) for start in (0, 1)])
    gain = max(float(_PROGRESS_WEIGHT * progress + _SENSITIVITY_WEIGHT * sensitivity), 0.0)
    if not math.isfinite(gain):  # differences of huge penalty values overflow
        return None
    if reference is None:
        return gain
    return gain / value if value > 0 else None


def is_check_due(suggestion_count: int, parameter_count: int) -> bool:
    """Return whether a search compares its expected gain with `min_gain` at this suggestion."""
    required_count = _BASE_SUGGESTIONS + _SUGGESTIONS_PER_PARAMETER * parameter_count
    if suggestion_count < min(required_count, _MAX_REQUIRED_SUGGESTIONS):
        return False
    return suggestion_count % max(1, int(_CHECK_INTERVAL_FRACTION * suggestion_count)) == 0


def describe_gain(gain: float, objectives: ObjectiveSpec) -> str:
    if objectives.objective_count == 1:
        return f"{gain:.2g} in {objectives.metrics[0]!r}"
    return f"{100 * gain:.2g}% of the hypervolume"
