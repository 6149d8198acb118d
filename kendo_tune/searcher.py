"""KendoSearch: Tune's searcher hooks, delegated to a `Study`."""

from __future__ import annotations

import math
import os
import uuid
import weakref
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.fs
from ray import cloudpickle
from ray.tune.experiment import Trial
from ray.tune.result import DEFAULT_METRIC
from ray.tune.search import Searcher

from kendo_tune.acquisition.scalarisation import ScalarisationKind
from kendo_tune.gp.kernel_set import Kernels
from kendo_tune.models.regression import Accuracy
from kendo_tune.ray_adapter import continuation, object_options, observer, recovery, validation
from kendo_tune.ray_adapter.dispatcher import Dispatcher
from kendo_tune.ray_adapter.domains import build_search_space, convert_prior
from kendo_tune.ray_adapter.experiment import (
    ExperimentReader,
    ExperimentSource,
    read_trial_list,
)
from kendo_tune.ray_adapter.internals import (
    EXPERIMENT_STATE_PATTERN,
    TuneContext,
    TuneController,
    get_tune_context,
    locate_experiment,
)
from kendo_tune.space.define_by_run import SpaceFunction
from kendo_tune.space.placeholders import Objects
from kendo_tune.space.sampler import Constraint
from kendo_tune.space.search_space import Config, SearchSpace
from kendo_tune.study import serialization, summary
from kendo_tune.study.builder import StudyBuilder
from kendo_tune.study.builder_serialization import deserialize_builder, serialize_builder
from kendo_tune.study.settings import LEARNING_MODE, ReferencePoint, Settings, generate_seed
from kendo_tune.study.state_file import State, StateError, decode_state, write_state
from kendo_tune.study.study import Study, is_same_space
from kendo_tune.trials.dataframe import TrialTable
from kendo_tune.trials.end_reason import EndReason
from kendo_tune.trials.objectives import Names, ObjectiveSpec, to_float
from kendo_tune.trials.warm_start import build_evaluated_trial, split_initial_points

_PICKLE_VERSION = 1
# Tuner.restore runs an unpickled copy of the searcher. The copy finds the user's instance here,
# by the identity that they share, and marks it as superseded.
_ORIGINALS: weakref.WeakValueDictionary[str, KendoSearch] = weakref.WeakValueDictionary()


class SearchState(Enum):
    """The lifecycle of a `KendoSearch`. The values are pickled."""

    CONFIGURING = "configuring"  # a StudyBuilder buffers the inputs
    ACTIVE = "active"  # a Study receives them
    RESTORE_FAILED = "restore_failed"  # hooks raise, so that Tune cannot overwrite the saved run
    SUPERSEDED = "superseded"  # a restored copy holds the run's trials


class KendoSearch(Searcher):
    """Bayesian optimisation with an ensemble of GPs, for one or several objectives.

    Args:
        space: Tune domains or Optuna distributions in nested dicts and lists, or a define-by-run
            function of an Optuna-style trial. Defaults to Tune's `param_space`.
        metric: One name, or a list of 2 to 6. Defaults to Tune's.
        mode: "min" or "max", for each metric. Defaults to Tune's.
        points_to_evaluate: Configs to evaluate first. Missing parameters are sampled.
        evaluated_rewards: Their results, if they are already evaluated.
        seed: Makes a sequential run reproducible.
        constraints: Functions from a config to a bool. Every suggestion satisfies all of them.
        outcome_constraints: Bounds on metrics, such as "latency_ms <= 20".
        scope: Which results score a trial: "last", "all" (the best), "avg", "last-5-avg" or
            "last-10-avg".
        time_attr: The metric that measures a trial's progress.
        cost: The metric, such as "time_total_s", for cost-aware acquisition.
        related: Experiments on other data, or their DataFrames, for transfer learning.
        prior: Where the optimum probably is: a value or a narrower domain for some parameters.
        fidelity: A numeric parameter that buys accuracy with cost, such as a width. The search
            explores at its lower values; only trials at its upper bound can be the best.
        repeats: The maximum number of trials of one config. A config is rerun, with another
            `config["__trial_index__"]`, while that could change the best config or the front.
        min_gain: End the search once doubling it is expected to gain less: in the metric's
            units or, with several objectives, as a share of the hypervolume.
        goal: "optimize", or "learn" to model the whole response surface; see `predict`.
        preset: "default", or "paper" for the published method.
        kernels: The ensemble's kernels: built-in names or GPyTorch kernels.
        dispatch: Where GP fits and sample-path optimisations run: "local", "ray" or "auto".
        gpu_share: The fraction of one GPU to reserve for those jobs during the run.
        reference_point: The hypervolume reference: the worst relevant value of each objective.
        scalarisation: How sampled optima combine the objectives: "linear" or "chebyshev".
        concentration: Of the Dirichlet weights. Below 1 favours the Pareto front's extremes.
    """

    # Slots separate this class's attributes from a subclass's, which are pickled unchanged.
    __slots__ = (
        "_controller_ref",
        "_has_run",
        "_identity",
        "_metric",
        "_mode",
        "_param_space",
        "_restore_error",
        "_state",
        "_target",
        "_watched_trial_ids",
        "dispatcher",
    )

    def __init__(
        self,
        space: Config | SpaceFunction | None = None,
        metric: Names = None,
        mode: Names = None,
        points_to_evaluate: Sequence[Config] | None = None,
        evaluated_rewards: Sequence[Any] | None = None,
        *,
        seed: int | None = None,
        constraints: Sequence[Constraint] = (),
        outcome_constraints: Sequence[str] = (),
        scope: str = "last",
        time_attr: str = "training_iteration",
        cost: str | None = None,
        related: Sequence[ExperimentSource | pd.DataFrame] = (),
        prior: Config | None = None,
        fidelity: str | None = None,
        repeats: int | None = None,
        min_gain: float | None = None,
        goal: str = "optimize",
        preset: str = "default",
        kernels: Kernels | None = None,
        dispatch: str = "auto",
        gpu_share: float | None = None,
        reference_point: ReferencePoint | None = None,
        scalarisation: ScalarisationKind | None = None,
        concentration: float = 1.0,
    ) -> None:
        super().__init__()
        if goal == "learn" and mode is None and isinstance(metric, list | tuple):
            mode = [LEARNING_MODE] * len(metric)
        settings = Settings(
            ObjectiveSpec.parse(
                metric, mode, outcome_constraints, scope, time_attr, cost, fidelity, repeats
            ),
            generate_seed() if seed is None else seed,
            constraints,
            preset,
            scalarisation,
            concentration,
            reference_point,
            goal,
            kernels,
            min_gain,
            convert_prior(prior),
        )
        self.dispatcher = Dispatcher(dispatch, gpu_share)
        builder = StudyBuilder(settings, self.dispatcher, DEFAULT_METRIC, has_new_prior=True)
        if space is not None and space != {}:
            builder.space = build_search_space(space)
        builder.initial_points, trials = split_initial_points(points_to_evaluate, evaluated_rewards)
        builder.add_external_trials(trials)
        builder.sources = recovery.read_related(related)
        self._state = SearchState.CONFIGURING
        self._restore_error: Exception | None = None
        self._controller_ref: weakref.ref[TuneController] | None = None  # the observed one
        self._has_run = False  # whether Tune has run trials since the construction or a restore
        # Set while the space is built from Tune's param_space, whose placeholders Tune resolves.
        self._param_space: Config | None = None
        self._watched_trial_ids: set[str] | None = set()  # see `recovery.reconcile_trials`
        self._identity = uuid.uuid4().hex
        _ORIGINALS[self._identity] = self
        self._configure(builder)

    @classmethod
    def from_experiment(
        cls,
        path: ExperimentSource,
        space: Config | SpaceFunction | None = None,
        *,
        previous_values: Config | None = None,
        storage_filesystem: pyarrow.fs.FileSystem | None = None,
        **options: Any,
    ) -> KendoSearch:
        """Return a searcher that holds every trial of a run, to inspect or extend the run.

        Args:
            path: The experiment's path or URI, or its `ResultGrid` or `ExperimentAnalysis`.
            space: The space to continue in. Defaults to the next `param_space`, else the run's.
            previous_values: What the run's trials used for the parameters that the space adds.
            options: Arguments of `KendoSearch`. They default to the run's.
        """
        if not isinstance(previous_values, dict | None):
            raise TypeError(f"previous_values must be a config dict; got {previous_values!r}.")
        experiment = ExperimentReader(path, storage_filesystem)
        search = cls(**continuation.merge_arguments(experiment, options))
        builder = continuation.extend_experiment(
            experiment,
            replace(search._get_builder(), has_new_prior="prior" in options),
            space,
            previous_values,
            has_new_constraints="constraints" in options,
        )
        search._configure(builder)
        return search

    @property
    def state(self) -> SearchState:
        return self._state

    @property
    def study(self) -> Study:
        """The active study or, while configuring, a preview of it."""
        if self._restore_error:
            raise self._restore_error
        return self._target if isinstance(self._target, Study) else self._target.get_preview()

    def _set_target(self, target: StudyBuilder | Study) -> None:
        """Set the object that receives all inputs."""
        self._target = target
        if isinstance(target, Study) and self._state is SearchState.CONFIGURING:
            self._state = SearchState.ACTIVE
        objectives = target.settings.objectives
        self._metric = objectives.metrics[0] if len(objectives.metrics) == 1 else None
        self._mode = objectives.modes[0] if len(objectives.modes) == 1 else None

    def _configure(self, builder: StudyBuilder) -> None:
        """Switch to `builder`, or to its study if it is final. An error changes nothing."""
        is_final = builder.is_complete and not builder.accepts_any_space
        self._set_target(builder.build() if is_final else builder)

    def _activate_study(self) -> Study:
        """Return the active study. The first trial ends the configuration."""
        if isinstance(self._target, StudyBuilder) and not self._restore_error:
            self._set_target(self._target.build())
        return self.study

    def _get_builder(self) -> StudyBuilder:
        """Return the current builder, or one that reproduces the active study."""
        target = self._target
        if isinstance(target, StudyBuilder):
            return target
        return StudyBuilder(target.settings, self.dispatcher, DEFAULT_METRIC, target.space, target)

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: Config, **spec: Any
    ) -> bool:
        builder = self._get_builder()
        settings = builder.settings.with_defaults(metric, mode, DEFAULT_METRIC)
        own_space = builder.space
        context = get_tune_context()
        if builder.base and not builder.accepts_any_space:
            object_options.restore_option_order(context, builder.base.option_fingerprints)
        plain = own_space.definition if own_space else None
        space = build_search_space(config, plain, context.objects)
        if own_space and not space.parameters:  # param_space holds only constants
            space = own_space
        elif own_space and not is_same_space(own_space, space):
            # With the same layout, only the objects differ, and trials get those of param_space.
            if not (builder.accepts_any_space or own_space.layout == space.layout):
                return False
            space = build_search_space(config, None, context.objects)
        self._configure(replace(builder, settings=settings, space=space, accepts_any_space=False))
        if space is not own_space:
            self._param_space = config
        return True

    def suggest(self, trial_id: str) -> Any:
        study, context = self._activate_study(), get_tune_context()
        if context.controller is not None:
            self._attach_to_run(context.controller, is_resumed=False)
            validation.validate_experiment(study, context, self._param_space is not None)
            self._reconcile_trials(context)
            self.dispatcher.reserve_gpu(context.get_gpu_bundles())
        if study.accept_new_trial is not None and not study.accept_new_trial():
            return None
        config = study.ask(trial_id, context.estimate_remaining_trials())
        self._has_run |= context.controller is not None
        return Searcher.FINISHED if config is None else config

    def _attach_to_run(self, controller: TuneController, *, is_resumed: bool) -> None:
        """Start to observe `controller`, unless it is the one that is being observed."""
        if self._controller_ref is not None and self._controller_ref() is controller:
            return
        study = self.study
        if self._has_run:
            raise ValueError(
                "This KendoSearch holds the trials of an earlier run. Create a new KendoSearch "
                "for a new search, or extend that run with KendoSearch.from_experiment(path)."
            )
        if study.experiment and not is_resumed:  # a restored state warm-starts a new experiment
            study.parent_experiments.update([study.experiment])
        study.experiment = locate_experiment(controller)
        study.option_fingerprints |= object_options.fingerprint_options(study.space)
        observer.observe_controller(controller, study)
        self._controller_ref, self._has_run = weakref.ref(controller), is_resumed

    def _reconcile_trials(self, context: TuneContext) -> None:
        if context.controller is not None and self._watched_trial_ids != set():
            self._watched_trial_ids = recovery.reconcile_trials(
                self.study,
                context.get_trials(),
                self._watched_trial_ids,
                context.get_repeat_groups(),
            )

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        self._activate_study().report(trial_id, result)

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        study = self._activate_study()
        if trial_id in study.repeats.groups:
            return  # a Repeater passes the mean of trials that `observer` has recorded
        if error and result and get_tune_context().is_repeater_call:
            # `error` is that of the last repeat only, and `result` is the mean of the others.
            error = math.isnan(to_float(result.get(self.metric)))
        study.tell(trial_id, EndReason.CRASHED if error else None, result)

    def on_pause(self, trial_id: str) -> None:
        """Called by BOHB's scheduler, before Tune passes the result. The trial stays pending."""

    def on_unpause(self, trial_id: str) -> None:
        """See `on_pause`."""

    def add_evaluated_point(
        self,
        parameters: Config,
        value: Any,
        error: bool = False,
        pruned: bool = False,
        intermediate_values: Sequence[Any] | None = None,
    ) -> None:
        """Add a config that was evaluated elsewhere.

        Args:
            value: A number, one number for each objective, or a result dict.
            intermediate_values: The values at steps 1, 2, and so on.
        """
        if forwarded := get_tune_context().get_forwarded_trials():
            self.add_evaluated_trials(*forwarded)
            return
        reason = EndReason.PRUNED if pruned else EndReason.COMPLETED
        reason = EndReason.CRASHED if error else reason
        trial = build_evaluated_trial(parameters, value, reason, intermediate_values)
        self._target.add_external_trials([trial])

    def add_evaluated_trials(self, trials_or_analysis: Any, metric: Names = None) -> None:
        """Add the trials of a DataFrame, `ResultGrid` or `ExperimentAnalysis`, or `Trial`s.

        Args:
            metric: The name of this search's single objective in those trials, if it differs.
                For a DataFrame, it may be a list with a column for each objective.
        """
        source = trials_or_analysis
        if isinstance(source, pd.DataFrame):
            self._target.add_table(TrialTable(source.copy(), metric))
            return
        if not isinstance(metric, str | None):
            raise TypeError(f"metric can be a list only for a DataFrame; got {metric!r}.")
        if isinstance(source, Trial):
            source = [source]
        if isinstance(source, list | tuple):
            trials = read_trial_list(source)
        else:
            trials = ExperimentReader(source).read_trials()
        self._target.add_external_trials([trial._replace(objective=metric) for trial in trials])

    def save(self, checkpoint_path: str | os.PathLike[str]) -> None:
        context = get_tune_context()
        self._reconcile_trials(context)
        if context.controller is not None and context.is_experiment_finished:
            observer.end_remaining_trials(context.controller, self.study)
        write_state(checkpoint_path, serialization.serialize_study(self.study, cloudpickle.dumps))
        if context.is_search_finished:
            self.dispatcher.release_gpu()

    def restore(self, checkpoint_path: str | os.PathLike[str]) -> None:
        try:
            state = decode_state(Path(checkpoint_path).read_bytes(), str(checkpoint_path))
            space = self._restore_given_space(state)
            study = continuation.restore_study(state, self._target.settings, space, self.dispatcher)
        except Exception as error:
            # By default Tune ignores the error and starts a new run in the same directory.
            self._state, self._restore_error = SearchState.RESTORE_FAILED, error
            get_tune_context().enable_fail_fast()
            raise
        if study.space is not space:
            self._param_space = None
        self._state, self._restore_error = SearchState.ACTIVE, None
        self._controller_ref, self._has_run = None, False
        self._watched_trial_ids = None
        self._set_target(study)

    def _restore_given_space(self, state: State) -> SearchSpace | None:
        """Return this searcher's space, with the objects of `param_space` in their saved order."""
        context, space = get_tune_context(), self._target.space
        object_options.restore_option_order(context, serialization.get_option_fingerprints(state))
        if space is None or self._param_space is None or not context.objects:
            return space
        return build_search_space(self._param_space, space.definition, context.objects)

    def restore_from_dir(self, checkpoint_dir: str) -> None:
        super().restore_from_dir(checkpoint_dir)
        context = get_tune_context()
        context.patch_restore_state()
        if context.controller is not None:
            self._attach_to_run(context.controller, is_resumed=True)
            original = _ORIGINALS.get(self._identity, self)
            if original is not self:
                original._state = SearchState.SUPERSEDED
        elif any(Path(checkpoint_dir).glob(EXPERIMENT_STATE_PATTERN)):
            # The experiment may have moved, and state formats 1 and 2 do not locate it.
            filesystem = cloudpickle.dumps(pyarrow.fs.LocalFileSystem())
            self.study.experiment = os.path.abspath(checkpoint_dir), filesystem

    def __getstate__(self) -> State:
        """Return a state without any class of this package, so that modules are free to move."""
        watched = self._watched_trial_ids
        return {
            "version": _PICKLE_VERSION,
            "state": self._state.value,
            "restore_error": self._restore_error and str(self._restore_error),
            "identity": self._identity,
            "dispatch": self.dispatcher.mode,
            "gpu_share": self.dispatcher.gpu_share,
            "has_run": self._has_run,
            "param_space": self._param_space,
            "watched_trial_ids": None if watched is None else sorted(watched),
            "builder": serialize_builder(self._get_builder()),
            "attributes": vars(self),
        }

    def __setstate__(self, state: State) -> None:
        serialization.check_pickle_version(state, "KendoSearch", _PICKLE_VERSION)
        vars(self).update(state["attributes"])
        error, watched = state["restore_error"], state["watched_trial_ids"]
        self._state = SearchState(state["state"])
        self._restore_error = None if error is None else StateError(error)
        self._identity = state["identity"]
        self.dispatcher = Dispatcher(state["dispatch"], state["gpu_share"])
        self._controller_ref, self._has_run = None, state["has_run"]
        self._param_space = state["param_space"]
        self._watched_trial_ids = None if watched is None else set(watched)
        self._configure(deserialize_builder(state["builder"], self._build_space, self.dispatcher))

    def _build_space(self, definition: Config, objects: Objects) -> SearchSpace:
        if self._param_space is None:
            return build_search_space(definition, None, objects)
        return build_search_space(self._param_space, definition, objects)

    @property
    def fallback_count(self) -> int:
        """The number of suggestions that were quasi-random because the model failed."""
        study = self._get_builder().base
        return study.optimizer.fallback_count if study else 0

    @property
    def unused_rows(self) -> pd.Series:
        """For each DataFrame row that gave no final result, the cause, by the row's index."""
        rows = self.study.unused_rows if self._get_builder().is_complete else []
        index = pd.Index([label for label, _ in rows])
        return pd.Series([cause for _, cause in rows], index, dtype=object, name="cause")

    def kernel_weights(self) -> dict[str, dict[str, float]]:
        """Return `{metric: {kernel name: weight}}`, fitted to all results so far."""
        return summary.compute_kernel_weights(self._require_trials())

    def predict(
        self, configs: Config | Sequence[Config] | pd.DataFrame, metric: str | None = None
    ) -> tuple[Any, Any]:
        """Return the predictive mean and standard deviation of a fully trained trial's metric.

        Args:
            configs: One config, which gives floats; or a list or DataFrame, which gives arrays.
            metric: An objective or a constrained metric. Required with several objectives.
        """
        mean, std = self._require_trials().get_predictor(metric).predict(configs)
        return (mean.item(), std.item()) if isinstance(configs, dict) else (mean, std)

    def accuracy(self, metric: str | None = None) -> Accuracy:
        """Return the leave-one-out accuracy of `predict` on the trials so far."""
        return self._require_trials().get_predictor(metric).regressor.compute_accuracy()

    def pareto_front(self) -> pd.DataFrame:
        """Return the Pareto-optimal trials among those that are valid and fully trained."""
        history = self._require_trials().history
        rows = summary.find_pareto_rows(history, np.ones(len(history), bool))
        configs = [history.space.to_config(point) for point in history["point"][rows]]
        return summary.build_trial_table(history, rows, configs)

    def hypervolume(self, reference_point: ReferencePoint | None = None) -> float:
        """Return the volume that the Pareto front dominates; see `kendo_tune.hypervolume`."""
        study = self._require_trials()
        if reference_point is None:
            reference_point = study.settings.reference_point
        rows = summary.find_pareto_rows(study.history, np.ones(len(study.history), bool))
        return summary.compute_hypervolume(study.history, rows, reference_point)

    def _require_trials(self) -> Study:
        """Return the study, or raise if it does not hold the run's trials."""
        has_study = self._state is not SearchState.SUPERSEDED and self._get_builder().is_complete
        if not (has_study and len(self.study.history)):
            raise RuntimeError(
                "This KendoSearch does not hold the run's trials: none has run, or Tune used a "
                "copy, as it does after a restore and under Ray Client. Use "
                "KendoSearch.from_experiment(path), best_result(results) or pareto_front(results)."
            )
        return self.study
