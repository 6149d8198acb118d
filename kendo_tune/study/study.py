"""The ask/tell core: a search with a known space and known objectives. It does not import Ray."""

from __future__ import annotations

import copy
import logging
import math
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from kendo_tune.execution import Executor
from kendo_tune.models.predictor import MetricPredictor
from kendo_tune.models.presets import get_preset
from kendo_tune.models.transfer import SourceTask
from kendo_tune.space.config_parser import TRIAL_INDEX_KEY, format_label
from kendo_tune.space.encoding import hash_points
from kendo_tune.space.fidelity import Fidelity
from kendo_tune.space.parameters import ParameterRef
from kendo_tune.space.placeholders import (
    are_equal,
    find_values,
    is_unresolved,
    iter_leaves,
    resolve_placeholders,
)
from kendo_tune.space.previous_values import fill_previous_values
from kendo_tune.space.priors import Prior
from kendo_tune.space.sampler import Constraint, Sampler
from kendo_tune.space.search_space import Config, SearchSpace
from kendo_tune.study import termination
from kendo_tune.study.optimizer import Optimizer
from kendo_tune.study.repeat_policy import get_trial_index
from kendo_tune.study.settings import Settings
from kendo_tune.trials.dataframe import TrialTable, read_trials
from kendo_tune.trials.end_reason import EndReason, Status
from kendo_tune.trials.history import MAX_TRIALS, History
from kendo_tune.trials.objectives import Outcome
from kendo_tune.trials.repeats import RepeatGroup, RepeatTable
from kendo_tune.trials.resume_check import SchedulerState
from kendo_tune.trials.successive_halving import RungTable
from kendo_tune.trials.warm_start import ExternalTrial, convert_to_results, parse_external_configs

logger = logging.getLogger(__name__)
_MAX_LOGGED_ROWS = 10  # unused table rows that one warning lists


class Study:
    """Suggests configs with `ask`, and records their results with `report` and `tell`."""

    def __init__(
        self,
        settings: Settings,
        history: History,
        executor: Executor,
        source_tasks: Sequence[SourceTask] = (),
    ) -> None:
        self.settings = settings
        self.history = history
        self.executor = executor
        self.source_tasks = source_tasks
        self.suggestion_count = 0  # in this run, unlike the trials of a warm start
        self.rungs = RungTable()
        self.scheduler_state = SchedulerState()
        # Set by KendoScheduler, which may give a free worker to a paused trial instead.
        self.accept_new_trial: Callable[[], bool] | None = None
        self.repeats = RepeatTable(history.objectives)
        self.pending_reasons: dict[str, EndReason] = {}  # of trials that are about to end
        # Experiments are given by their directory and their pickled filesystem.
        self.experiment: tuple[str, bytes] | None = None  # the last one that used this study
        self.parent_experiments: dict[str, bytes] = {}  # those that trials are inherited from
        # By placeholder hash: identifies the objects that the points' option indices refer to.
        self.option_fingerprints: dict[str, list[str]] = {}
        self.unused_rows: list[tuple[Hashable, str]] = []  # (table index, cause)
        self.sampler = Sampler(history.space, settings.constraints, settings.seed)
        self.optimizer = self._create_optimizer()
        self._predictors: dict[str, tuple[int, MetricPredictor]] = {}  # with history.version

    @property
    def space(self) -> SearchSpace:
        return self.history.space

    def validate_space(self) -> None:
        """Raise ValueError if `fidelity` or `repeats` cannot apply to the space."""
        if self._fidelity_error:
            raise ValueError(self._fidelity_error)
        if self.settings.objectives.repeats and TRIAL_INDEX_KEY in self.space.required_names:
            raise ValueError(f"repeats sets {TRIAL_INDEX_KEY!r}; remove it from the space.")

    def ask(self, trial_id: str, remaining_trials: float = math.inf) -> Config | None:
        """Start a trial and return its config, or return None if the search has ended.

        Args:
            remaining_trials: The number of full trials that the budget allows, including this one.
        """
        trial_count = len(self.history)
        if trial_id in self.history.row_by_trial_id:
            raise ValueError(f"trial_id={trial_id!r} has been suggested before; it must be unique.")
        if trial_count >= MAX_TRIALS:
            logger.warning("KendoSearch has reached its limit of %d trials.", MAX_TRIALS)
            return None
        if self._is_below_min_gain():
            return None
        point = self.optimizer.ask(trial_id, remaining_trials)
        if point is None:
            logger.warning(
                "KendoSearch ends after %d trials: the search space is exhausted, with no "
                "untried config left%s.",
                trial_count,
                " that satisfies the constraints" if self.settings.constraints else "",
            )
            return None
        self.suggestion_count += 1
        if not self.settings.objectives.repeats:
            return self.space.to_suggestion(point, trial_count)
        # A define-by-run function gives every trial of a config the same `trial.number`.
        config = self.space.to_suggestion(point, int(self.history.config_rows[trial_count]))
        return config | {TRIAL_INDEX_KEY: get_trial_index(self.history, trial_count)}

    def _is_below_min_gain(self) -> bool:
        """Return whether `min_gain` ends the search now; if so, log the cause."""
        settings, history = self.settings, self.history
        is_due = termination.is_check_due(self.suggestion_count, len(self.space.parameters))
        if settings.min_gain is None or self.optimizer.queue or not is_due:
            return False
        gain = termination.estimate_doubling_gain(history, settings.reference_point)
        if gain is None or gain >= settings.min_gain:
            return False
        logger.warning(
            "KendoSearch ends after %d trials: doubling the search is expected to gain %s, less "
            "than min_gain=%g.",
            len(history),
            termination.describe_gain(gain, history.objectives),
            settings.min_gain,
        )
        return True

    def report(self, trial_id: str, result: Mapping[str, Any]) -> None:
        """Record an intermediate result. Passing the last result again has no effect."""
        history, row = self._find_or_add_trial(trial_id, result)
        if row is not None and history.record_result(row, result):
            self.pending_reasons.pop(trial_id, None)  # the trial was not stopped after all
            self._update_group(trial_id)

    def pause_trial(self, trial_id: str) -> None:
        self._set_live_status(trial_id, Status.PAUSED)

    def resume_trial(self, trial_id: str) -> None:
        self._set_live_status(trial_id, Status.RUNNING)

    def _set_live_status(self, trial_id: str, status: Status) -> None:
        history, row = self._find_or_add_trial(trial_id, {})
        if row is not None and not history.has_ended(trial_id):
            history.set_live(row, status)

    def record_end_reason(self, trial_id: str, reason: EndReason) -> EndReason:
        """Record why a trial is about to end, unless a reason is recorded; return the one kept."""
        return self.pending_reasons.setdefault(trial_id, reason)

    def tell(
        self, trial_id: str, reason: EndReason | None, result: Mapping[str, Any] | None = None
    ) -> None:
        """End a trial. `reason` defaults to the recorded one, or else is inferred from `result`."""
        recorded_reason = self.pending_reasons.pop(trial_id, None)
        history, row = self._find_or_add_trial(trial_id, result or {})
        if row is None or history.has_ended(trial_id):
            return
        if result is not None and history.space.has_placeholders:
            unresolved_config = self.space.to_unresolved_config(history["point"][row])
            for config in find_values(dict(result), "config"):
                self.space.register_objects(unresolved_config, config)
        reason = reason or recorded_reason or _infer_end_reason(history, row, result)
        history.end_trial(row, reason, result)
        self._update_group(trial_id)

    def add_repeat(self, trial_id: str, group: RepeatGroup) -> None:
        """Make the trial's results count towards the mean of a group that has been suggested."""
        if group.group_id in self.history.row_by_trial_id:
            self.repeats.add_trial(trial_id, group)

    def has_trial(self, trial_id: str) -> bool:
        return trial_id in self._get_history(trial_id).row_by_trial_id

    def has_ended(self, trial_id: str, group: RepeatGroup | None = None) -> bool:
        """Whether the trial has its final result. For a repeat, its group's mean is not one."""
        return (self.repeats.trials if group else self._get_history(trial_id)).has_ended(trial_id)

    def abandon_running_trials(self, keep: Container[str] = frozenset()) -> None:
        """Mark every running or paused trial as interrupted, unless its id is in `keep`."""
        for history in (self.repeats.trials, self.history):
            trial_ids = list(history.row_by_trial_id)
            for row in np.flatnonzero(history.live_mask).tolist():
                is_live_group = history is self.history and self.repeats.has_live_trial(
                    trial_ids[row]
                )
                if not (trial_ids[row] in keep or is_live_group):
                    history.end_trial(row, EndReason.INTERRUPTED)

    def add_external_trials(self, trials: Sequence[ExternalTrial]) -> None:
        """Add trials that ran elsewhere or after the last save: all of them, or none on error."""
        trials = [trial for trial in trials if not self.has_ended(trial.trial_id, trial.group)]
        new_configs: dict[str, Config] = {}
        for trial in trials:
            group = trial.group or self.repeats.groups.get(trial.trial_id)
            row_id = group.group_id if group else trial.trial_id
            if row_id not in self.history.row_by_trial_id:
                new_configs.setdefault(row_id, trial.config)
        if len(self.history) + len(new_configs) > MAX_TRIALS:
            raise ValueError(
                f"Got {len(new_configs)} earlier trials; a search holds at most {MAX_TRIALS}."
            )
        # Both conversions can raise, so they precede the first change to the history.
        results_by_trial = [convert_to_results(trial, self.history.objectives) for trial in trials]
        points, in_space = parse_external_configs([*new_configs.values()], self.space, self.sampler)
        self._add_trials(new_configs, points, in_space)
        self._replay_trials(trials, results_by_trial)
        self.parent_experiments.update(trial.origin for trial in trials if trial.origin)

    def _replay_trials(
        self, trials: Sequence[ExternalTrial], results_by_trial: Sequence[Sequence[Any]]
    ) -> None:
        for trial, results in zip(trials, results_by_trial, strict=True):
            if trial.group:
                self.add_repeat(trial.trial_id, trial.group)
            history = self._get_history(trial.trial_id)
            row = history.row_by_trial_id[trial.trial_id]
            for count, result in enumerate(results, 1):
                is_stop = count == len(results) and trial.end_reason == EndReason.SCHEDULER_STOP
                history.record_result(row, result, continues=not is_stop)
        # Divergence depends on the gaps of all trials, so none ends before all are recorded.
        for trial in trials:
            history = self._get_history(trial.trial_id)
            history.end_trial(history.row_by_trial_id[trial.trial_id], trial.end_reason)
            self.pending_reasons.pop(trial.trial_id, None)
        groups = dict.fromkeys(self.repeats.groups.get(trial.trial_id) for trial in trials)
        for group in filter(None, groups):
            self.repeats.update_group(group, self.history)

    def add_table(self, table: TrialTable) -> None:
        """Add a table's trials. Rows without a final result are appended to `unused_rows`."""
        history = self.history
        trials, unused_rows = read_trials(table, self.space, history.objectives)
        self.add_external_trials([trial for _, trial in trials])
        is_complete = history.complete_mask
        for index, trial in trials:
            row = history.row_by_trial_id[trial.trial_id]
            if trial.end_reason == EndReason.UNKNOWN and not is_complete[row]:
                cause = (
                    f"it ended at {history.objectives.time_attr} {history['progress'][row]:g}, "
                    "before other trials, and is classified as stopped early; drop that column if "
                    "the result is final"
                )
                unused_rows.append((index, cause))
        if unused_rows:
            lines = [f"Row {index!r}: {cause}." for index, cause in unused_rows[:_MAX_LOGGED_ROWS]]
            logger.warning(
                "%d of the table's %d rows give no final result; unused_rows lists them all.\n%s",
                len(unused_rows),
                len(table.frame),
                "\n".join(lines),
            )
        self.unused_rows += unused_rows

    def set_source_tasks(self, source_tasks: Sequence[SourceTask]) -> None:
        self.source_tasks = source_tasks
        self._rebuild_optimizer()

    def apply_constraints(self, previous_constraints: Sequence[Constraint]) -> None:
        """Re-evaluate the trials and the queue, which were checked with `previous_constraints`."""
        history, sampler = self.history, self.sampler
        previous_sampler = Sampler(self.space, previous_constraints, self.settings.seed)
        in_space = history["in_search_space"]
        for row, point in enumerate(history["point"]):
            if not in_space[row]:
                parsed = self.space.parse_config(self.space.to_parsable_config(point))[1]
                has_errors = parsed.errors or parsed.out_of_range
                if has_errors or previous_sampler.satisfies_constraints(point):
                    continue  # it was not excluded by a constraint
            in_space[row] = sampler.satisfies_constraints(point)
        history.version += 1
        rng, queue = np.random.default_rng(0), self.optimizer.queue
        kept = [p for p in queue if sampler.complete_partial_point(p, set(), rng) is not None]
        if len(kept) < len(queue):
            logger.warning(
                "%d of the remaining points_to_evaluate violate the constraints and are skipped.",
                len(queue) - len(kept),
            )
        self.optimizer.queue = kept

    def replace_space(self, space: SearchSpace, previous_values: Config | None = None) -> None:
        """Continue in `space`. If it differs from the current one, every point is converted."""
        old_space = self.space
        sampler = Sampler(space, self.settings.constraints, self.settings.seed)
        if is_same_space(old_space, space) and not previous_values:
            self.history.space, self.sampler = space, sampler
            self._rebuild_optimizer()
            return
        configs = [old_space.to_parsable_config(point) for point in self.history["point"]]
        if previous_values:
            configs = fill_previous_values(configs, space, previous_values)
        points, in_space = parse_external_configs(configs, space, sampler)
        self.source_tasks = [task.convert_to_space(old_space, space) for task in self.source_tasks]
        queued_configs = [old_space.to_parsable_config(point) for point in self.optimizer.queue]
        self.history.replace_space(space, points, in_space)
        self.option_fingerprints = {}
        self.sampler = sampler
        self.optimizer = self._create_optimizer()
        self.optimizer.queue = list(space.parse_configs(queued_configs)[0])

    def copy(self) -> Study:
        """Return a study with its own trial data, but the same settings, space and executor."""
        history = copy.deepcopy(self.history, memo={id(self.space): self.space})
        study = Study(self.settings, history, self.executor, self.source_tasks)
        study.optimizer.copy_state_from(self.optimizer)
        study.rungs, study.repeats = copy.deepcopy((self.rungs, self.repeats))
        study.scheduler_state = copy.deepcopy(self.scheduler_state)
        study.suggestion_count = self.suggestion_count
        study.pending_reasons = dict(self.pending_reasons)
        study.experiment, study.parent_experiments = self.experiment, dict(self.parent_experiments)
        study.option_fingerprints = dict(self.option_fingerprints)
        study.unused_rows = list(self.unused_rows)
        return study

    def get_predictor(self, metric: str | None) -> MetricPredictor:
        """Return a regression model of `metric`, fitted to all results so far."""
        history, settings = self.history, self.settings
        metrics = [outcome.metric for outcome in history.objectives.outcomes]
        if not metric and history.objectives.objective_count == 1:
            metric = metrics[0]
        if metric is None or metric not in metrics:
            raise ValueError(f"metric must be one of {metrics}; got {metric!r}.")
        if metric not in self._predictors or self._predictors[metric][0] != history.version:
            preset = get_preset("learn", settings.preset, settings.kernels)
            predictor = MetricPredictor(history, metrics.index(metric), preset)
            self._predictors[metric] = history.version, predictor
        return self._predictors[metric][1]

    def predict_scores(self, trial_ids: Sequence[str], outcome: Outcome) -> np.ndarray:
        """Return each trial's observed score on `outcome`, else the predicted one, else NaN."""
        history = self.history
        rows = np.array([history.row_by_trial_id.get(trial_id, -1) for trial_id in trial_ids])
        for index, own_outcome in enumerate(history.objectives.outcomes):
            if own_outcome.metric == outcome.metric and len(history):
                observed = history["scores"][rows, index]
                predicted = self.optimizer.predict_scores(rows, index)
                scores = np.where(np.isnan(observed), predicted, observed)
                return np.where(rows < 0, np.nan, scores * own_outcome.sign * outcome.sign)
        return np.full(len(rows), np.nan)

    def _get_history(self, trial_id: str) -> History:
        """Return the table that receives the trial's results."""
        return self.repeats.trials if trial_id in self.repeats.groups else self.history

    def _update_group(self, trial_id: str) -> None:
        if group := self.repeats.groups.get(trial_id):
            self.repeats.update_group(group, self.history)

    def _find_or_add_trial(
        self, trial_id: str, result: Mapping[str, Any]
    ) -> tuple[History, int | None]:
        """Return a trial's table and row. An unknown trial is added if `result` has its config."""
        history = self._get_history(trial_id)
        if trial_id not in history.row_by_trial_id:
            for config in find_values(dict(result), "config"):
                point, parsed = self.space.parse_config(config)
                if not (parsed.errors or parsed.out_of_range):
                    in_space = [self.sampler.satisfies_constraints(point)]
                    self._add_trials([trial_id], point[None], in_space)
        return history, history.row_by_trial_id.get(trial_id)

    def _add_trials(
        self, trial_ids: Iterable[str], points: np.ndarray, in_search_space: Iterable[bool]
    ) -> None:
        history = self.history
        # Tune restarts a crashed trial under a new id, so match it by its point.
        crashed_rows = np.flatnonzero(history["status"] == Status.CRASHED)[::-1]
        crashed = dict(zip(hash_points(history["point"][crashed_rows]), crashed_rows, strict=True))
        for trial_id, point, key, is_in_space in zip(
            trial_ids, points, hash_points(points), in_search_space, strict=True
        ):
            retry_of = int(crashed.get(key, -1))
            history.add_trial(trial_id, point, in_search_space=is_in_space, retry_of=retry_of)

    def _create_optimizer(self) -> Optimizer:
        preset, seed = self.settings.build_preset(), self.settings.seed
        prior = Prior(self.space, self.settings.prior)
        has_prior = prior.marginals and not preset.is_learning
        fidelity, self._fidelity_error = None, ""
        if name := self.history.objectives.fidelity:
            try:
                fidelity = Fidelity(self.space, name, self.sampler)
            except ValueError as error:  # this space may yet be replaced; see `validate_space`
                self._fidelity_error = str(error)
        return Optimizer(
            self.history,
            self.sampler,
            preset,
            self.executor,
            seed,
            self.source_tasks,
            prior if has_prior else None,
            fidelity,
        )

    def _rebuild_optimizer(self) -> None:
        optimizer = self._create_optimizer()
        optimizer.copy_state_from(self.optimizer)
        self.optimizer = optimizer


def _infer_end_reason(history: History, row: int, result: Mapping[str, Any] | None) -> EndReason:
    """Return the end reason of a trial whose hooks were not called by Tune's controller."""
    if result is None:
        return EndReason.INTERRUPTED
    # A result after which the scheduler let the trial continue was passed to `report` before.
    if result.get("done") or history.is_duplicate_result(row, result):
        return EndReason.COMPLETED
    return EndReason.SCHEDULER_STOP


def is_same_space(old: SearchSpace, new: SearchSpace) -> bool:
    """Whether every point denotes the same config in both spaces, as far as objects are known."""
    # The layout omits objects, but a choice of NumPy numbers is sorted only if they are known.
    are_ordered = [[parameter.ordered for parameter in space.parameters] for space in (old, new)]
    if old.layout != new.layout or are_ordered[0] != are_ordered[1]:
        return False
    for first, second in zip(list_option_objects(old), list_option_objects(new), strict=True):
        if is_unresolved(first) or is_unresolved(second) or are_equal(first, second):
            continue
        # An unpickled instance without __eq__ can be recognised only by its repr.
        if format_label(first) != format_label(second):
            return False
    return True


def list_option_objects(space: SearchSpace) -> list[Any]:
    """Return the values in the options of all choices that `space.layout` does not describe."""
    leaves = iter_leaves([parameter.options for parameter in space.parameters])
    return [
        resolve_placeholders(leaf, space.objects)
        for leaf in leaves
        if not isinstance(leaf, ParameterRef | int | float | str | None)
    ]
