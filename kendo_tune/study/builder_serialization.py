"""Convert a `StudyBuilder` to and from the state of a pickled searcher; see `serialization`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kendo_tune.execution import Executor
from kendo_tune.space.placeholders import Objects
from kendo_tune.space.search_space import Config, SearchSpace
from kendo_tune.study.builder import SourceData, StudyBuilder
from kendo_tune.study.serialization import (
    deserialize_objectives,
    deserialize_prior,
    deserialize_settings,
    deserialize_study,
    serialize_objectives,
    serialize_prior,
    serialize_settings,
    serialize_study,
)
from kendo_tune.study.state_file import State, decode_state, encode_state
from kendo_tune.trials.dataframe import TrialTable
from kendo_tune.trials.end_reason import EndReason
from kendo_tune.trials.repeats import RepeatGroup
from kendo_tune.trials.warm_start import ExternalTrial


def serialize_builder(builder: StudyBuilder) -> State:
    """Return a state for pickling: built-in types, state-file bytes and the user's objects."""
    settings, space, base = builder.settings, builder.space, builder.base
    state = {
        "settings": serialize_settings(settings),
        "user_code": {"constraints": settings.constraints, "kernels": settings.kernels},
        "prior": serialize_prior(settings.prior),
        "has_new_prior": builder.has_new_prior,
        "space": None if space is None else space.definition,
        "objects": {} if space is None else space.objects,
        "study": None,
        "study_has_constraints": bool(base and base.settings.constraints),
        "unused_rows": [] if base is None else base.unused_rows,
        "default_metric": builder.default_metric,
        "accepts_any_space": builder.accepts_any_space,
        "previous_values": builder.previous_values,
        "initial_points": builder.initial_points,
        "trials": _serialize_trials(builder.trials),
        "tables": [_serialize_trials(table) for table in builder.tables],
        "sources": [
            (name, _serialize_trials(trials), objectives and serialize_objectives(objectives))
            for name, trials, objectives in builder.sources
        ],
    }
    if base is not None:  # the user's objects are stored above, so the file omits them
        state["study"] = encode_state(serialize_study(base, dumps=lambda _: b""))
    return state


def deserialize_builder(
    state: State, build_space: Callable[[Config, Objects], SearchSpace], executor: Executor
) -> StudyBuilder:
    settings = deserialize_settings(
        state, **state["user_code"], prior=deserialize_prior(state["prior"])
    )
    space, base = None, None
    if state["space"] is not None:
        space = build_space(state["space"], state["objects"])
        if state["study"] is not None:
            study_state = decode_state(state["study"], "The pickled study")
            constraints = settings.constraints if state["study_has_constraints"] else ()
            base_settings = replace(settings, constraints=constraints)
            base = deserialize_study(study_state, base_settings, space, executor)
            base.unused_rows = list(state["unused_rows"])
    sources = [
        SourceData(name, _deserialize_trials(trials), spec and deserialize_objectives(spec))
        for name, trials, spec in state["sources"]
    ]
    return StudyBuilder(
        settings,
        executor,
        state["default_metric"],
        space,
        base,
        accepts_any_space=state["accepts_any_space"],
        previous_values=state["previous_values"],
        has_new_prior=state["has_new_prior"],
        initial_points=list(state["initial_points"]),
        trials=_deserialize_trials(state["trials"]),
        tables=[_deserialize_trials(table) for table in state["tables"]],
        sources=sources,
    )


def _serialize_trials(trials: list[ExternalTrial] | TrialTable) -> Any:
    if isinstance(trials, TrialTable):
        return {"frame": trials.frame, "metric": trials.objective_columns}
    return [
        (trial_id, config, reports, int(reason), objective, group and tuple(group), origin)
        for trial_id, config, reports, reason, objective, group, origin in trials
    ]


def _deserialize_trials(state: Any) -> Any:
    if isinstance(state, dict):
        return TrialTable(state["frame"], state["metric"])
    return [
        ExternalTrial(
            trial_id,
            config,
            reports,
            EndReason(code),
            objective,
            group and RepeatGroup(*group),
            origin,
        )
        for trial_id, config, reports, code, objective, group, origin in state
    ]
