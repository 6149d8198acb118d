"""KendoLogger: log a search's progress to the console and to TensorBoard."""

from __future__ import annotations

import logging
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
from ray.tune import Callback
from ray.tune.experiment import Trial

from kendo_tune.acquisition.improvement import infer_reference_point
from kendo_tune.models.exploded_trials import CurveSummary, find_exploded_trials
from kendo_tune.ray_adapter.dispatcher import Dispatcher
from kendo_tune.ray_adapter.internals import find_study, get_staging_directory, get_tune_context
from kendo_tune.space.config_parser import drop_trial_index, format_label
from kendo_tune.study.serialization import check_pickle_version
from kendo_tune.study.study import Study
from kendo_tune.study.summary import compute_hypervolume, find_pareto_rows
from kendo_tune.study.termination import describe_gain, estimate_doubling_gain
from kendo_tune.trials.history import History
from kendo_tune.trials.leader import find_leading_trial

logger = logging.getLogger(__name__)

_PICKLE_VERSION = 1
_MAX_TIME_FRACTION = 0.02  # of Tune's event loop that logging may take
_MIN_TRIALS_FOR_REFERENCE = 5  # valid trials from which the reference point is inferred
_MAX_CONFIG_LENGTH = 1000  # characters on the console

_Scalars = dict[str, dict[str, float]]  # {group: {name: value}}


class KendoLogger(Callback):
    """Logs the best result and its config, the trials' states, and the searcher's own state.

    TensorBoard shows the numbers as the run "kendo" in the experiment directory; the step is the
    number of ended trials.

    Args:
        interval: The minimum number of seconds between two console messages.
    """

    def __init__(self, interval: float = 30.0) -> None:
        self._interval = interval
        self._reference: list[float] | None = None
        self._reset_progress()

    def _reset_progress(self) -> None:
        self._writer: Any = None
        self._logged_trial_count = self._printed_version = 0
        self._next_log_time = self._next_print_time = 0.0

    def __getstate__(self) -> dict[str, Any]:
        own_names = vars(KendoLogger()).keys()
        return {
            "version": _PICKLE_VERSION,
            "interval": self._interval,
            "reference": self._reference,
            "subclass_attributes": {k: v for k, v in vars(self).items() if k not in own_names},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_interval" in state:  # version 0.2.0 pickled the instance dict
            self._interval, self._reference = state["_interval"], state["_reference"]
        else:
            check_pickle_version(state, "KendoLogger", _PICKLE_VERSION)
            self._interval, self._reference = state["interval"], state["reference"]
            vars(self).update(state["subclass_attributes"])
        self._reset_progress()

    def get_state(self) -> dict[str, Any]:
        return {"reference": self._reference}

    def set_state(self, state: dict[str, Any]) -> None:
        self._reference = state["reference"]

    def setup(self, *arguments: Any, **info: Any) -> None:
        self._reset_progress()

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        if not trials or self._next_log_time == math.inf:
            return
        start_time, context = time.monotonic(), get_tune_context()
        is_last_step = context.is_experiment_finished
        if start_time < self._next_log_time and not is_last_step:
            return
        try:
            study = find_study(context.controller)
            if study is None:
                raise TypeError("the experiment's search_alg is not a KendoSearch")
            self._log_progress(study, trials, is_last_step)
            # Tune's last upload to storage precedes on_experiment_end.
            if is_last_step:
                self._close_writer()
            self._next_log_time = start_time + (time.monotonic() - start_time) / _MAX_TIME_FRACTION
        except Exception as error:  # a logging failure, such as a full disk, must not end the run
            logger.warning("KendoLogger is disabled after an error: %r", error)
            self._next_log_time = math.inf

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        self._close_writer()
        self._reference = None

    def _close_writer(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def _log_progress(self, study: Study, trials: list[Trial], is_last_step: bool) -> None:
        history, trial_count = study.history, study.history.ended_trial_count
        may_print = is_last_step or time.monotonic() >= self._next_print_time
        # A scheduler that pauses trials may not end any for a long time.
        should_print = may_print and history.version > self._printed_version
        should_write = trial_count > self._logged_trial_count
        if not (should_print or should_write):
            return
        scalars = self._collect_scalars(study, trials)
        if should_write:
            self._write_scalars(trials[0], scalars, trial_count)
        if should_print:
            print(_format_progress(study, trials, scalars), flush=True)
            self._printed_version = history.version
            self._next_print_time = time.monotonic() + self._interval

    def _write_scalars(self, trial: Trial, scalars: _Scalars, trial_count: int) -> None:
        from tensorboardX import SummaryWriter

        if self._writer is None:
            directory = Path(get_staging_directory(trial), "kendo")
            self._writer = SummaryWriter(str(directory), flush_secs=2)
        for group, values in scalars.items():
            for name, value in values.items():
                tag = f"kendo/{group}/{name}".replace(" ", "_")
                self._writer.add_scalar(tag, value, trial_count)
        self._logged_trial_count = trial_count

    def _collect_scalars(self, study: Study, trials: list[Trial]) -> _Scalars:
        objectives = study.history.objectives
        scalars: _Scalars = {"trials": _count_trials(study, trials)}
        if study.settings.goal == "optimize":
            scalars["best"] = self._compute_best(study)
            gain = estimate_doubling_gain(study.history, study.settings.reference_point)
            scalars["expected"] = {} if gain is None else {"gain": gain}
        for index, weights in study.optimizer.get_latest_weights().items():
            if index < objectives.objective_count:
                scalars[f"weights of {objectives.metrics[index]}"] = weights
        if isinstance(study.executor, Dispatcher):
            scalars["jobs"] = dict(study.executor.places)
        return scalars

    def _compute_best(self, study: Study) -> dict[str, float]:
        """Return the best value of a single objective, or else the hypervolume, once defined."""
        history, objectives = study.history, study.history.objectives
        objective_count = objectives.objective_count
        signs = objectives.signs[:objective_count]
        rows = find_pareto_rows(history, np.ones(len(history), bool))
        if objective_count == 1:
            if not len(rows):
                return {}
            return {objectives.metrics[0]: signs[0] * history.mean_scores[rows[0], 0]}
        # Inferred only once: a reference that follows the worst trial would distort the curve.
        if self._reference is None and history.valid_mask.sum() >= _MIN_TRIALS_FOR_REFERENCE:
            scores = history.mean_scores[history.valid_mask, :objective_count]
            self._reference = (signs * infer_reference_point(scores, scores)).tolist()
        reference_point = study.settings.reference_point
        if reference_point is None:
            reference_point = self._reference
        if reference_point is None:
            return {}
        return {"hypervolume": compute_hypervolume(history, rows, reference_point)}


def _count_trials(study: Study, trials: list[Trial]) -> dict[str, float]:
    """Count Tune's trials by state. Failed ones have crashed or diverged."""
    counts = dict.fromkeys(["running", "paused", "stopped", "failed", "finished"], 0.0)
    ended_states = _classify_ended_trials(study.history, study.history, study.history["point"])
    if groups := study.repeats.groups:
        rows = [
            study.history.row_by_trial_id[groups[i].group_id]
            for i in study.repeats.trials.row_by_trial_id
        ]
        points = study.history["point"][rows]
        ended_states |= _classify_ended_trials(study.history, study.repeats.trials, points)
    live_states = {Trial.RUNNING: "running", Trial.PAUSED: "paused", Trial.ERROR: "failed"}
    for trial in trials:
        if trial.status != Trial.PENDING:
            counts[
                live_states.get(trial.status) or ended_states.get(trial.trial_id, "stopped")
            ] += 1
    return counts


def _classify_ended_trials(history: History, table: History, points: np.ndarray) -> dict[str, str]:
    """Return the state of each trial of `table`, which is `history` or its table of repeats."""
    is_failed = table.failed_mask
    for index in range(history.objectives.objective_count):
        is_failed |= find_exploded_trials(history, points, CurveSummary.from_history(table, index))
    states = np.select([is_failed, table.complete_mask], ["failed", "finished"], "stopped")
    return dict(zip(table.row_by_trial_id, states.tolist(), strict=True))


def _format_progress(study: Study, trials: list[Trial], scalars: _Scalars) -> str:
    """Return the console message: results first, and the searcher's own state on the last line."""
    texts = {
        group: f"{group}: " + ", ".join(f"{name} {value:.4g}" for name, value in values.items())
        for group, values in scalars.items()
        if values and group not in ("trials", "expected")
    }
    counts = ", ".join(f"{count:.0f} {state}" for state, count in scalars["trials"].items())
    heading = [
        f"KENDO after {study.history.ended_trial_count} trials",
        texts.pop("best", ""),
        counts,
    ]
    lines = [" | ".join(filter(None, heading))]
    if study.settings.goal == "optimize":
        lines += _format_best_configs(study.history, trials)
    if expected := scalars.get("expected"):
        gain = describe_gain(expected["gain"], study.history.objectives)
        lines.append(f"expected gain from as many trials again: {gain}")
    return "\n  ".join(filter(None, [*lines, " | ".join(texts.values())]))


def _format_best_configs(history: History, trials: list[Trial]) -> list[str]:
    """Describe the best valid trial for each objective or, without one, the leading trial."""
    objectives, scores = history.objectives, history.mean_scores
    all_rows, rows = np.ones(len(history), bool), {}
    front = find_pareto_rows(history, all_rows)
    if len(front):
        best_rows = front[scores[front, : objectives.objective_count].argmax(0)]
        labels = [f"best config for {metric}" for metric in objectives.metrics]
        rows = dict(zip(labels if len(labels) > 1 else ["best config"], best_rows, strict=True))
    elif leader := find_leading_trial(history, all_rows):
        rows = {f"best config so far, {leader[1]}": leader[0]}
    lines, trial_ids = [], list(history.row_by_trial_id)
    for label, row in rows.items():
        configs = (trial.config for trial in trials if trial.trial_id == trial_ids[row])
        config = next(configs, None) or history.space.to_config(history["point"][row])
        config = drop_trial_index(config)
        values = zip(objectives.metrics, objectives.signs * scores[row], strict=False)
        details = ", ".join(f"{metric} {value:.4g}" for metric, value in values)
        text = format_label(config)[:_MAX_CONFIG_LENGTH]
        lines.append(f"{label} (trial {trial_ids[row]}, {details}): {text}")
    return lines
