"""Configuration errors that are detectable only with a running experiment or a saved state."""

from __future__ import annotations

import numpy as np

from kendo_tune.ray_adapter.internals import TuneContext, find_repeater
from kendo_tune.study.state_file import StateError
from kendo_tune.study.study import Study
from kendo_tune.trials.end_reason import Status
from kendo_tune.trials.history import History
from kendo_tune.trials.objectives import ObjectiveSpec

# A metric that this many fully trained trials have not reported is assumed to be misspelt.
MAX_TRIALS_WITHOUT_METRIC = 5


def validate_experiment(study: Study, context: TuneContext, resolves_placeholders: bool) -> None:
    """Raise ValueError if the experiment is misconfigured; called before each suggestion."""
    history = study.history
    if history.space.has_placeholders and not resolves_placeholders:
        raise ValueError(
            "The search space contains objects or sample_from functions, which Tune does not "
            "save. Pass the space again: Tuner.restore(path, trainable, param_space=...), or "
            "param_space=... in a new run."
        )
    study.validate_space()  # a restore may have changed the constraints
    if find_repeater(context.controller) and history.objectives.repeats:
        raise ValueError("repeats replaces Repeater, which reruns every config: use one of them.")
    if find_repeater(context.controller) and len(history.objectives.outcomes) > 1:
        raise ValueError(
            "Repeater forwards only one metric, so it cannot be used with several objectives "
            "or with outcome_constraints."
        )
    if metric := _find_unreported_metric(history, context):
        raise ValueError(
            f"{MAX_TRIALS_WITHOUT_METRIC} trials have completed, and none has reported "
            f"{metric!r}. Check the name, and that it is reported before a scheduler's max_t."
        )


def _find_unreported_metric(history: History, context: TuneContext) -> str | None:
    """Return a required metric that no trial has reported, once enough trials have completed."""
    objectives, is_reported = history.objectives, ~np.isnan(history["scores"])
    outcomes = zip(objectives.outcomes, is_reported.any(0), strict=True)
    unreported = [outcome.metric for outcome, has_value in outcomes if not has_value]
    if objectives.time_attr != ObjectiveSpec().time_attr and not history["progress"].any():
        unreported.append(objectives.time_attr)
    if objectives.cost and np.isnan(history["cost"]).all():
        unreported.append(objectives.cost)
    if not unreported:
        return None
    has_reports = (history["progress"] > 0) | is_reported.any(1)
    # Stopped and diverged trials may end before a metric's first report, and inherited trials
    # come from another trainable.
    own_ids = {trial.trial_id for trial in context.get_trials()}
    is_own = np.array([trial_id in own_ids for trial_id in history.row_by_trial_id], bool)
    has_finished = (history["status"] == Status.FINISHED) & ~np.isneginf(history["scores"]).any(1)
    completed_count = (is_own & has_finished & has_reports).sum()
    return unreported[0] if completed_count >= MAX_TRIALS_WITHOUT_METRIC else None


def validate_saved_objectives(given: ObjectiveSpec, saved: ObjectiveSpec) -> None:
    """Raise StateError if a non-default argument in `given` differs from the saved state's."""
    defaults, saved_arguments = ObjectiveSpec().to_arguments(), saved.to_arguments()
    for name, value in given.to_arguments().items():
        if value not in (defaults[name], saved_arguments[name]):
            raise StateError(
                f"The state was saved with {name}={saved_arguments[name]!r}, not {value!r}. To "
                f"change it, start a new run with KendoSearch.from_experiment(path, {name}=...)."
            )
