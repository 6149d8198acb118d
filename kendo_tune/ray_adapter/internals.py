"""Every use of Ray's private API, and the one inspection of the call stack."""

from __future__ import annotations

import inspect
import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd
import pyarrow.fs
from ray import cloudpickle
from ray._private.state import available_resources_per_node
from ray.tune import Checkpoint, ExperimentAnalysis, Result, ResultGrid, ResumeConfig
from ray.tune.execution.tune_controller import TuneController as TuneController
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler, HyperBandScheduler, TrialScheduler
from ray.tune.search import ConcurrencyLimiter, Repeater, Searcher
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kendo_tune.space.placeholders import OBJECT_TAG, Objects
from kendo_tune.study.study import Study
from kendo_tune.trials.end_reason import EndReason
from kendo_tune.trials.objectives import get_metric, to_float
from kendo_tune.trials.repeats import RepeatGroup

TUNER_FILE = "tuner.pkl"
EXPERIMENT_STATE_PATTERN = "experiment_state-*.json"
SEARCH_GENERATOR_PATTERN = "search_gen_state-*"
VARIANT_GENERATOR_PATTERN = "basic-variant-state-*"
# The attributes in which Ray's schedulers, and by convention users', keep these two arguments.
_MAX_T_ATTRIBUTES = ("_max_t", "_max_t_attr", "max_t")
_TIME_ATTR_ATTRIBUTES = ("_time_attr", "time_attr")


@dataclass(frozen=True)
class TuneContext:
    """The state of a running experiment that Tune does not pass to a searcher's hooks.

    Attributes:
        controller: None if the hook was not called by Tune.
        resume_config: Set only during a restore.
        restored_trials: The trials that a restore has loaded but not yet added to the controller.
        resolvers: Tune's resolvers for the placeholders of `param_space`, by path. They are
            available before the controller is.
        is_repeater_call: Whether a `Repeater` called the hook.
        forwarded_batch: The variables of a wrapper's `add_evaluated_trials` that called the hook.
    """

    controller: TuneController | None = None
    resume_config: Any = None  # a ResumeConfig, whose enum fields Ray annotates as str
    restored_trials: list[Trial] | None = None
    resolvers: Mapping[Any, list[Any]] = field(default_factory=dict)
    is_repeater_call: bool = False
    forwarded_batch: Mapping[str, Any] | None = None

    @property
    def objects(self) -> Objects:
        """The objects of `param_space`, by placeholder hash."""
        return {key: value for group in self.list_object_groups() for key, value in group.items()}

    @property
    def is_search_finished(self) -> bool:
        """Whether Tune will request no more suggestions."""
        return self.controller is not None and bool(self.controller.search_alg.is_finished())

    @property
    def is_experiment_finished(self) -> bool:
        """Whether this is the controller's last step."""
        return self.controller is not None and bool(self.controller.is_finished())

    def get_trials(self) -> list[Trial]:
        return [] if self.controller is None else self.controller.get_trials()

    def get_gpu_bundles(self) -> list[float] | None:
        """Return the GPUs of each bundle of the latest trial, or None before the first trial."""
        trials = self.get_trials()
        factory = trials[-1].placement_group_factory if trials else None
        return [bundle.get("GPU", 0) for bundle in factory.bundles] if factory else None

    def get_remaining_seconds(self) -> float:
        """Return what is left of `time_budget_s`; infinite without one."""
        stoppers: list[Any] = [] if self.controller is None else [self.controller._stopper]
        for stopper in stoppers:
            stoppers.extend(getattr(stopper, "_stoppers", ()))  # of a CombinedStopper
        is_timeout = (stopper for stopper in stoppers if hasattr(stopper, "_timeout_seconds"))
        return min((stopper._budget for stopper in is_timeout), default=math.inf)

    def estimate_remaining_trials(self) -> float:
        """Return the full trials that can start under `num_samples` and end in `time_budget_s`."""
        if self.controller is None:
            return math.inf
        trials, seconds = self.get_trials(), self.get_remaining_seconds()
        count = getattr(self.controller.search_alg, "total_samples", math.inf) - len(trials)
        if math.isinf(seconds):
            return count
        longest = max((trial.last_result.get("time_total_s", 0) for trial in trials), default=0)
        worker_count = max(sum(trial.status == Trial.RUNNING for trial in trials), 1)
        return min(count, 1 + worker_count * (seconds / longest - 1)) if longest else count

    def mark_trial_changed(self, trial: Trial) -> None:
        """Make Tune's next snapshot serialise `trial` again."""
        if self.controller is not None:
            self.controller._mark_trial_to_checkpoint(trial)

    def get_forwarded_trials(self) -> tuple[list[Trial], str] | None:
        """Return the trials and metric that a wrapper is passing on as points, or None.

        A wrapper inherits `add_evaluated_trials`, which omits curves and end reasons. The whole
        batch is returned for its first point, and no trial for the others.
        """
        if self.forwarded_batch is None:
            return None
        trials, metric, trial = (self.forwarded_batch[key] for key in ("trials", "metric", "trial"))
        is_first = trial is next(t for t in trials if metric in t.last_result)
        return list(trials) if is_first else [], metric

    def get_repeat_groups(self) -> dict[str, RepeatGroup]:
        """Return the group of each trial, if the experiment has a `Repeater`."""
        repeater = find_repeater(self.controller)
        return get_repeat_groups({"name:Repeater": vars(repeater)}) if repeater else {}

    def list_object_groups(self) -> list[Objects]:
        """Return the objects at each path of `param_space`; a choice has several."""
        return [
            {
                resolver.hash: resolver.resolve()
                for resolver in group
                if resolver.TOKEN == OBJECT_TAG
            }
            for group in self.resolvers.values()
        ]

    def replace_objects(self, objects: Objects) -> None:
        """Make Tune resolve the given placeholders to other objects."""
        for group in self.resolvers.values():
            for resolver in group:
                if resolver.hash in objects:
                    resolver._value = objects[resolver.hash]

    def patch_restore_state(self) -> None:
        """Work around two bugs in Tune that would hang or abort the restore in progress."""
        controller, resume, trials = self.controller, self.resume_config, self.restored_trials
        if controller is None or resume is None or trials is None:
            return
        # A ConcurrencyLimiter would wait indefinitely for trials that are not resumed.
        live_ids: set[str] = set()
        if resume.unfinished == ResumeConfig.ResumeType.RESUME:
            live_ids = {trial.trial_id for trial in trials if not trial.is_finished()}
        for limiter in iter_searchers(controller):
            if isinstance(limiter, ConcurrencyLimiter):
                limiter.live_trials &= live_ids | limiter.cached_results.keys()
                limiter.num_unfinished_live_trials = len(limiter.live_trials & live_ids)
        # A restarted trial copies the failed trial's config, in which Tune expects placeholders.
        if resume.errored == ResumeConfig.ResumeType.RESTART and controller._placeholder_resolvers:
            for trial in trials:
                if trial.status == Trial.ERROR:
                    trial.config = get_unresolved_config(trial)

    def enable_fail_fast(self) -> None:
        """Make Tune propagate an error of the restore in progress, not start a new experiment."""
        if self.controller is not None:
            self.controller._fail_fast = True


def get_tune_context() -> TuneContext:
    """Return the context of the current hook call, read from the controller's stack frames."""
    variables: dict[str, Any] = {}
    resolvers, is_repeater_call, batch = None, False, None
    frame = inspect.currentframe()
    while frame is not None:
        module_name = frame.f_globals.get("__name__")
        if module_name == TuneController.__module__:
            variables = {**frame.f_locals, **variables}  # inner frames take precedence
        elif module_name == "ray.tune.tune" and not variables:
            resolvers = resolvers or frame.f_locals.get("placeholder_resolvers")
        elif frame.f_code is Searcher.add_evaluated_trials.__code__:
            batch = frame.f_locals
        is_repeater_call |= module_name == Repeater.__module__
        frame = frame.f_back
    controller, resume_config = variables.get("self"), variables.get("resume_config")
    restored_trials = None if resume_config is None else variables.get("trials")
    resolvers = getattr(controller, "_placeholder_resolvers", resolvers) or {}
    return TuneContext(
        controller, resume_config, restored_trials, resolvers, is_repeater_call, batch
    )


def wrap_components(
    controller: TuneController,
    wrap_stopper: Callable[[Any], Any],
    wrap_scheduler: Callable[[Any], Any],
    wrap_search: Callable[[Any], Any],
) -> None:
    """Replace the controller's stopper, scheduler and search algorithm. They are not modified."""
    controller._stopper = wrap_stopper(controller._stopper)
    controller._scheduler_alg = wrap_scheduler(controller._scheduler_alg)
    controller._search_alg = wrap_search(controller._search_alg)


def locate_experiment(controller: TuneController) -> tuple[str, bytes]:
    """Return the experiment's directory and its pickled filesystem."""
    storage: Any = controller._storage
    return storage.experiment_fs_path, cloudpickle.dumps(storage.storage_filesystem)


def iter_searchers(controller: TuneController | None) -> Iterator[Any]:
    """Yield the wrappers around the experiment's searcher, outermost first, then the searcher."""
    searcher = getattr(getattr(controller, "search_alg", None), "searcher", None)
    while searcher is not None:
        yield searcher
        searcher = getattr(searcher, "searcher", None)


def take_over_concurrency_limit(controller: TuneController) -> float:
    """Disable each `ConcurrencyLimiter`, which counts paused trials, and return the limit."""
    limiters = [s for s in iter_searchers(controller) if isinstance(s, ConcurrencyLimiter)]
    for limiter in limiters:
        limiter._limit_concurrency = False
    return min((limiter.max_concurrent for limiter in limiters), default=math.inf)


def has_paused_trials(controller: TuneController) -> bool:
    return bool(controller._paused_trials)


def find_study(controller: TuneController | None) -> Study | None:
    """Return the study of the experiment's `KendoSearch`, or None for any other searcher."""
    for searcher in iter_searchers(controller):
        study = getattr(searcher, "study", None)
        if isinstance(study, Study):
            return study
    return None


def meets_stop_criteria(result: Mapping[str, Any], stop: Mapping[str, float]) -> bool:
    """Return whether `result` reaches any threshold in Tune's `stop` dict."""
    return any(to_float(get_metric(result, name)) >= limit for name, limit in stop.items())


def find_repeater(controller: TuneController | None) -> Repeater | None:
    return next((s for s in iter_searchers(controller) if isinstance(s, Repeater)), None)


def find_repeat_group(controller: TuneController, trial_id: str) -> RepeatGroup | None:
    repeater = find_repeater(controller)
    group = repeater._trial_id_to_group.get(trial_id) if repeater else None
    return RepeatGroup(group.primary_trial_id, group.max_trials) if group else None


def get_repeat_groups(generator_state: Mapping[str, Any]) -> dict[str, RepeatGroup]:
    """Return each trial's group in the unpickled state of a search generator."""
    return {
        trial_id: RepeatGroup(group.primary_trial_id, group.max_trials)
        for key, state in generator_state.items()
        if key.startswith("name:")  # the state of a wrapper, such as Repeater or a subclass
        for trial_id, group in state.get("_trial_id_to_group", {}).items()
    }


def classify_scheduler_stop(scheduler: Any, trial: Trial, result: Mapping[str, Any]) -> EndReason:
    """Return whether `scheduler`, which has stopped `trial` at `result`, did so at its limit."""
    is_builtin = scheduler.on_trial_result.__module__.startswith("ray.")
    reason = EndReason.PRUNED if is_builtin else EndReason.SCHEDULER_STOP
    # A wrapper, such as ResourceChangingScheduler, has the scheduler that decides as an attribute.
    wrapped = [value for value in vars(scheduler).values() if isinstance(value, TrialScheduler)]
    if wrapped:
        reason = classify_scheduler_stop(wrapped[0], trial, result)
        if reason == EndReason.PRUNED and not is_builtin:
            reason = EndReason.SCHEDULER_STOP  # the wrapper may apply a limit of its own
    max_t = _get_first_attribute(scheduler, _MAX_T_ATTRIBUTES)
    time_attr = _get_first_attribute(scheduler, _TIME_ATTR_ATTRIBUTES)
    if max_t is None or not isinstance(time_attr, str):
        return reason
    if isinstance(scheduler, HyperBandScheduler) and trial in scheduler._trial_info:
        bracket, _ = scheduler._trial_info[trial]
        if not bracket._halves:  # rounding can put a bracket's last rung below max_t
            max_t = bracket._cumul_r
    is_at_limit = to_float(get_metric(result, time_attr)) >= to_float(max_t)
    stops_at_limit = getattr(scheduler, "_stop_last_trials", True)
    return EndReason.MAX_T if is_at_limit and stops_at_limit else EndReason.PRUNED


def _get_first_attribute(instance: Any, names: tuple[str, ...]) -> Any:
    return next((getattr(instance, name) for name in names if hasattr(instance, name)), None)


def set_end_reason(trial: Trial, reason: EndReason) -> None:
    """Store `reason` in the trial's metadata, which Tune saves with the experiment."""
    if isinstance(trial, Trial):
        trial.run_metadata.kendo_end_reason = reason.name
        trial.run_metadata.invalidate_cache()


def get_end_reason(trial: Trial) -> EndReason | None:
    name = getattr(trial.run_metadata, "kendo_end_reason", None)
    return None if name is None else EndReason[name]


def get_unresolved_config(trial: Trial) -> dict[Any, Any]:
    """Return a trial's config with Tune's placeholders instead of objects."""
    return trial._Trial__unresolved_config  # type: ignore[attr-defined]


class MetadataOnlyAnalysis(ExperimentAnalysis):
    """An `ExperimentAnalysis` that skips the per-trial DataFrames, which cost milliseconds each."""

    def _fetch_trial_dataframes(self) -> dict[str, pd.DataFrame]:
        return {}

    def _load_trials(self) -> list[Trial]:
        try:
            return super()._load_trials()
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{self._experiment_json_fs_path} is truncated or corrupt ({error}). If the "
                "experiment is running, retry after Tune has finished writing it."
            ) from error


def get_analysis(results: ResultGrid) -> ExperimentAnalysis:
    return results._experiment_analysis


def get_filesystem(analysis: ExperimentAnalysis) -> pyarrow.fs.FileSystem:
    return analysis._fs


def convert_to_result(analysis: ExperimentAnalysis, trial: Trial) -> Result:
    grid = ResultGrid.__new__(ResultGrid)  # the constructor would convert every trial
    grid._experiment_analysis = analysis
    return grid._trial_to_result(trial)


def get_tuner_objective(tuner_state: Mapping[str, Any]) -> tuple[str | None, str | None]:
    """Return the metric and mode in an unpickled `TUNER_FILE`."""
    tune_config = tuner_state["_tune_config"]
    return tune_config.metric, tune_config.mode


def get_param_spaces(generator_state: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return each `param_space` in the unpickled state of a search or variant generator."""
    if "experiment" in generator_state:
        return [generator_state["experiment"].spec["config"]]
    return [iterator.unresolved_spec["config"] for iterator in generator_state["_iterators"]]


class SnapshotSummary(NamedTuple):
    trial_ids: frozenset[str] = frozenset()
    start_time: float = 0.0  # of the session, in seconds since the epoch
    metric: str | None = None  # as given to Tune


def summarise_snapshot(content: bytes) -> SnapshotSummary:
    """Parse an `EXPERIMENT_STATE_PATTERN` file without unpickling anything."""
    snapshot = json.loads(content)
    trial_ids = frozenset(json.loads(state)["trial_id"] for state, _ in snapshot["trial_data"])
    start_time = snapshot["stats"].get("start_time", 0.0)
    return SnapshotSummary(trial_ids, start_time, snapshot["runner_data"].get("_metric"))


def may_have_stopped_all_trials(content: bytes) -> bool:
    """Return False only if the snapshot shows that Tune had no cause to stop the experiment."""
    try:
        state = json.loads(content)["runner_data"]
        stopper = cloudpickle.loads(bytes.fromhex(state["_stopper"]["value"]))
        has_failed_fast = state["_fail_fast"] and state["_has_errored"]
        return bool(has_failed_fast or state["_should_stop_experiment"] or stopper.stop_all())
    except Exception:  # the stopper is user code
        return True


def get_snapshot_path(analysis: ExperimentAnalysis) -> str:
    return analysis._experiment_json_fs_path


def has_tuner_scheduler(tuner_state: Mapping[str, Any]) -> bool:
    """Return whether the unpickled `TUNER_FILE` has a scheduler that can stop trials."""
    scheduler = tuner_state["_tune_config"].scheduler
    return scheduler is not None and type(scheduler) is not FIFOScheduler


def get_checkpoint_reports(trial: Trial) -> list[dict[str, Any]]:
    """Return the report of each checkpoint that Tune has kept."""
    manager = trial.run_metadata.checkpoint_manager
    return [] if manager is None else [entry.metrics for entry in manager.best_checkpoint_results]


def detach_checkpoints(trial: Trial) -> list[Checkpoint]:
    """Make Tune forget the trial's checkpoints, and return them."""
    manager: Any = trial.run_metadata.checkpoint_manager if isinstance(trial, Trial) else None
    if manager is None:
        return []
    entries = [*manager._checkpoint_results, manager.latest_checkpoint_result]
    manager._checkpoint_results, manager._latest_checkpoint_result = [], None
    trial.run_metadata.kendo_checkpoints_deleted = True
    trial.run_metadata.invalidate_cache()
    get_tune_context().mark_trial_changed(trial)
    return [entry.checkpoint for entry in entries if entry is not None and entry.checkpoint]


def has_deleted_checkpoints(trial: Trial) -> bool:
    """Return whether `keep_checkpoints` has deleted the trial's checkpoints."""
    return getattr(trial.run_metadata, "kendo_checkpoints_deleted", False)


def get_staging_directory(trial: Trial) -> str:
    """Return the driver's directory that Tune uploads to the experiment's storage."""
    assert trial.storage is not None
    return trial.storage.experiment_driver_staging_path


def list_free_gpu_nodes() -> list[str]:
    """Return node IDs, each repeated once per whole unallocated GPU of the node."""
    nodes = available_resources_per_node().items()
    return [node_id for node_id, free in nodes for _ in range(int(free.get("GPU", 0)))]


def build_node_affinity(node_id: str) -> NodeAffinitySchedulingStrategy:
    """Return a strategy under which a task fails, not queues, if the node lacks resources."""
    return NodeAffinitySchedulingStrategy(node_id, soft=False, _fail_on_unavailable=True)
