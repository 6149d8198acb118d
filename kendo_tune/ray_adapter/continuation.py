"""Combine a searcher's arguments with a saved run, to restore or to extend that run."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from kendo_tune.execution import Executor
from kendo_tune.ray_adapter import recovery, validation
from kendo_tune.ray_adapter.domains import build_search_space
from kendo_tune.ray_adapter.experiment import ExperimentReader
from kendo_tune.space.define_by_run import SpaceFunction
from kendo_tune.space.placeholders import UnresolvedValueError
from kendo_tune.space.search_space import Config, SearchSpace
from kendo_tune.study import serialization
from kendo_tune.study.builder import StudyBuilder
from kendo_tune.study.settings import Settings
from kendo_tune.study.state_file import State, StateError
from kendo_tune.study.study import Study
from kendo_tune.trials.objectives import ObjectiveSpec

_OPTIMISATION_ARGUMENTS = ("prior", "fidelity", "repeats", "min_gain")  # unused if goal="learn"


def restore_study(
    state: State, given: Settings, given_space: SearchSpace | None, executor: Executor
) -> Study:
    """Return the saved study. The `given` constraints, kernels and prior override the saved."""
    fields = serialization.USER_CODE_FIELDS
    overrides = {name: getattr(given, name) for name in fields if getattr(given, name)}
    user_code = serialization.load_user_code(state, overrides)
    settings = serialization.deserialize_settings(state, **user_code)
    validation.validate_saved_objectives(given.objectives, settings.objectives)
    space = serialization.select_space(state, given_space, build_search_space)
    study = serialization.deserialize_study(state, settings, space, executor)
    if space.has_placeholders and given_space and given_space.layout == space.layout:
        study.replace_space(given_space)  # 0.2.0 did not sort the NumPy options of param_space
    if given.constraints:
        with suppress(UnresolvedValueError):  # `validation` asks for the missing param_space
            _apply_new_constraints(study, state)
    return study


def merge_arguments(experiment: ExperimentReader, options: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `KendoSearch`: `options`, and the experiment's for the others."""
    if options.get("goal") == "learn":
        options = dict.fromkeys(_OPTIMISATION_ARGUMENTS) | options
    overrides = {name: options[name] for name in ObjectiveSpec.ARGUMENTS if name in options}
    saved = recovery.load_settings(experiment, **overrides)
    if options.get("goal") == "optimize":
        saved.require_mode(overrides.get("mode"))
    user_code = serialization.load_user_code(experiment.state, options) if experiment.state else {}
    arguments = vars(saved) | options | user_code | saved.objectives.to_arguments()
    return {name: value for name, value in arguments.items() if name != "objectives"}


def extend_experiment(
    experiment: ExperimentReader,
    builder: StudyBuilder,
    space: Config | SpaceFunction | None,
    previous_values: Config | None,
    *,
    has_new_constraints: bool,
) -> StudyBuilder:
    """Return `builder` with the experiment's trials. Without a `space`, it accepts any."""
    new_space = None if space is None else build_search_space(space)
    base = recovery.resume_study(
        experiment, builder.settings, new_space, builder.executor, previous_values
    )
    base.experiment = None  # `parent_experiments` has its current location
    if experiment.state and has_new_constraints:
        # They may read a parameter that only the next param_space has; it re-evaluates them.
        with suppress(ValueError) if space is None else nullcontext():
            _apply_new_constraints(base, experiment.state)
    if space is None:
        builder = replace(builder, accepts_any_space=True, previous_values=previous_values)
    return replace(builder, space=base.space, base=base)


def _apply_new_constraints(study: Study, state: State) -> None:
    """Re-evaluate the trials that were saved in `state`, since the constraints may differ."""
    saved_constraints = ()
    with suppress(StateError):  # the user may have passed them because they cannot be unpickled
        skipped = {"kernels": None, "prior": None}
        saved_constraints = serialization.load_user_code(state, skipped)["constraints"]
    study.apply_constraints(saved_constraints)
