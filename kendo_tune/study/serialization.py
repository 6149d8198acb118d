"""Convert studies to and from state dicts.

Every persisted identifier is a literal in this module, so renaming an attribute or moving a class
cannot change a format. Changing a literal requires a new format version and a migration, as does
changing a value of `Status` or `EndReason`.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kendo_tune.execution import Executor
from kendo_tune.models.curve_surrogates import CurveFitState
from kendo_tune.models.fidelity_surrogates import FidelityFitState
from kendo_tune.models.surrogates import SurrogateState
from kendo_tune.models.training_data import OutputKey
from kendo_tune.models.transfer import SourceTask
from kendo_tune.space.domains import ChoiceDomain, NumericDomain
from kendo_tune.space.search_space import Config, SearchSpace
from kendo_tune.study.optimizer import Optimizer
from kendo_tune.study.settings import Settings
from kendo_tune.study.state_file import State, StateError
from kendo_tune.study.study import Study, is_same_space, list_option_objects
from kendo_tune.study.summary_serialization import deserialize_summary, serialize_summary
from kendo_tune.trials.accumulator import GapStatistics, ScoreAccumulator, ScoreSeries
from kendo_tune.trials.end_reason import EndReason
from kendo_tune.trials.history import History
from kendo_tune.trials.objectives import ObjectiveSpec
from kendo_tune.trials.repeats import RepeatGroup
from kendo_tune.trials.resume_check import SchedulerState
from kendo_tune.trials.successive_halving import RungTable

USER_CODE_FIELDS = ("constraints", "kernels", "prior")  # a state file holds these as pickles
SpaceFactory = Callable[[Config], SearchSpace]
Dumps = Callable[[Any], bytes]

# Persisted key -> name in the code.
_SETTINGS_FIELDS = {
    "seed": "seed",
    "goal": "goal",
    "preset": "preset",
    "scalarisation": "scalarisation",
    "concentration": "concentration",
    "reference_point": "reference_point",
    "min_gain": "min_gain",
}
_ACCUMULATOR_FIELDS = {"step": "last_step", "progress": "progress", "last": "last_scores"}
_SERIES_FIELDS = {
    "recent": "recent",
    "best": "best",
    "sum": "total",
    "count": "count",
    "finite_step": "max_finite_step",
    "nan_count": "nan_count",
    "leading_gap": "leading_gap",
    "longest_gap": "longest_gap",
    "infinite": "is_infinite",
}
_HISTORY_COLUMNS = {
    "point": "point",
    "scores": "scores",
    "status": "status",
    "end_reason": "end_reason",
    "progress": "progress",
    "level": "level",
    "inside": "in_search_space",
    "retry_of": "retry_of",
    "cost": "cost",
}
_OUTPUT_KEYS: dict[str, OutputKey] = {"-1": "success", "-2": "cost"}  # others: outcome indices


def serialize_study(study: Study, dumps: Dumps = pickle.dumps) -> State:
    """Return the state to save. `dumps` pickles user objects."""
    repeats = study.repeats
    return {
        "settings": _serialize_settings_as_json(study.settings),
        "layout": study.space.layout,
        # These four are unpickled only by a searcher that needs them.
        "space": _dump_user_object(study.space.definition, dumps),
        "constraints": _dump_user_object(list(study.settings.constraints), dumps),
        "kernels": _dump_user_object(study.settings.kernels, dumps),
        "prior": _dump_user_object(serialize_prior(study.settings.prior), dumps),
        "history": _serialize_history(study.history),
        "optimizer": _serialize_optimizer(study.optimizer),
        "suggestion_count": study.suggestion_count,
        "related": [{"points": task.points, "scores": task.scores} for task in study.source_tasks],
        "rungs": serialize_rungs(study.rungs),
        "scheduler": _serialize_scheduler(study.scheduler_state),
        "repeats": {
            "trials": _serialize_history(repeats.trials),
            "groups": [repeats.groups[trial_id] for trial_id in repeats.trials.row_by_trial_id],
        }
        if repeats.groups
        else None,
        "pending_reasons": {key: int(reason) for key, reason in study.pending_reasons.items()},
        "experiment": study.experiment,
        "parents": list(study.parent_experiments.items()),
        "fingerprints": study.option_fingerprints,
    }


def deserialize_study(
    state: State, settings: Settings, space: SearchSpace, executor: Executor
) -> Study:
    """Return the saved study. `space` must have the saved layout."""
    history = _deserialize_history(state["history"], settings.objectives, space)
    study = Study(settings, history, executor, deserialize_source_tasks(state))
    _restore_optimizer(study.optimizer, state["optimizer"])
    study.suggestion_count = state["suggestion_count"]
    study.rungs = deserialize_rungs(state["rungs"])
    study.scheduler_state = _deserialize_scheduler(state["scheduler"])
    if saved := state["repeats"]:
        repeats = study.repeats
        repeats.trials = _deserialize_history(
            saved["trials"], settings.objectives, repeats.trials.space
        )
        for trial_id, group in zip(saved["trials"]["ids"], saved["groups"], strict=True):
            repeats.add_trial(trial_id, RepeatGroup(*group))
            history["trial_count"][history.row_by_trial_id[group[0]]] = group[1]
    study.pending_reasons = {key: EndReason(code) for key, code in state["pending_reasons"].items()}
    study.experiment = state["experiment"] and tuple(state["experiment"])
    study.parent_experiments = get_parent_experiments(state)
    study.option_fingerprints = get_option_fingerprints(state)
    return study


def deserialize_settings(state: State, **user_code: Any) -> Settings:
    """Return the saved settings, with the given values for `USER_CODE_FIELDS`."""
    saved = state["settings"]
    fields = _to_arguments(saved, _SETTINGS_FIELDS)
    return Settings(deserialize_objectives(saved["goals"]), **fields, **user_code)


def deserialize_source_tasks(state: State) -> list[SourceTask]:
    return [SourceTask(task["points"], task["scores"]) for task in state["related"]]


def get_end_reasons(state: State) -> dict[str, EndReason]:
    """Return the end reason of each trial. For a group's first repeat, it is the repeat's own."""
    tables = (
        [state["history"], state["repeats"]["trials"]] if state["repeats"] else [state["history"]]
    )
    return {
        trial_id: EndReason(code)
        for table in tables
        for trial_id, code in zip(table["ids"], table["columns"]["end_reason"], strict=True)
    }


def get_parent_experiments(state: State) -> dict[str, bytes]:
    return dict(state["parents"])


def get_option_fingerprints(state: State) -> dict[str, list[str]]:
    return state["fingerprints"]


def has_saved_layout(state: State, space: SearchSpace) -> bool:
    return space.layout == state["layout"]


def load_space(state: State, build_space: SpaceFactory) -> SearchSpace:
    return build_space(_load_user_object(state, "space"))


def select_space(state: State, given: SearchSpace | None, build_space: SpaceFactory) -> SearchSpace:
    """Return `given` if the saved points denote the same configs in it, else the saved space."""
    if given is None or not has_saved_layout(state, given):
        return load_space(state, build_space)
    if list_option_objects(given):
        # If the saved objects cannot be loaded, `given` is the user's replacement for them.
        with contextlib.suppress(StateError):
            saved = load_space(state, build_space)
            if not is_same_space(saved, given):
                return saved
    return given


def load_user_code(state: State, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `USER_CODE_FIELDS`: each from `overrides` if it is there, else the saved one."""
    return {
        name: overrides[name] if name in overrides else _load_user_object(state, name)
        for name in USER_CODE_FIELDS
    }


def _dump_user_object(value: Any, dumps: Dumps) -> bytes:
    try:
        return bytes(dumps(value))
    except Exception:  # a constraint that holds a lock or an open file must not fail the save
        return b""


def _load_user_object(state: State, name: str) -> Any:
    try:
        value = pickle.loads(state[name])
    except Exception as error:  # unpickling imports user modules, which can raise anything
        raise StateError(
            f"The saved {name} cannot be unpickled ({error!r}). Pass {name}=... again."
        ) from error
    return deserialize_prior(value) if name == "prior" else value


def serialize_prior(node: Any) -> Any:
    """Replace each domain with a tagged dict, so that no class of this package is pickled."""
    if isinstance(node, NumericDomain):
        return {"$range": [node.low, node.high, node.step, node.log, node.integer, node.bounded]}
    if isinstance(node, ChoiceDomain):
        return {"$choice": serialize_prior(list(node.options))}
    return _map_children(serialize_prior, node)


def deserialize_prior(node: Any) -> Any:
    if isinstance(node, dict) and "$range" in node:
        return NumericDomain(*node["$range"])
    if isinstance(node, dict) and "$choice" in node:
        return ChoiceDomain(deserialize_prior(node["$choice"]))
    return _map_children(deserialize_prior, node)


def _map_children(function: Callable[[Any], Any], node: Any) -> Any:
    if type(node) is dict:
        return {key: function(child) for key, child in node.items()}
    return type(node)(map(function, node)) if type(node) in (list, tuple) else node


def serialize_objectives(spec: ObjectiveSpec) -> list[Any]:
    return [
        spec.metrics,
        spec.modes,
        spec.outcome_constraints,
        spec.scope,
        spec.time_attr,
        spec.cost,
        spec.fidelity,
        spec.repeats,
    ]


def deserialize_objectives(values: Sequence[Any]) -> ObjectiveSpec:
    """The lists of earlier releases end before `cost` or before `fidelity`."""
    metrics, modes, outcome_constraints, *others = values
    return ObjectiveSpec(tuple(metrics), tuple(modes), tuple(outcome_constraints), *others)


def _get_fields(instance: Any, fields: Mapping[str, str]) -> State:
    return {key: getattr(instance, name) for key, name in fields.items()}


def _to_arguments(state: State, fields: Mapping[str, str]) -> dict[str, Any]:
    return {name: state[key] for key, name in fields.items()}


def serialize_settings(settings: Settings) -> State:
    """Return the settings other than `USER_CODE_FIELDS`, with the user's own reference point."""
    goals = serialize_objectives(settings.objectives)
    return _get_fields(settings, _SETTINGS_FIELDS) | {"goals": goals}


def _serialize_settings_as_json(settings: Settings) -> State:
    state = serialize_settings(settings)
    scores = settings.build_preset().acquisition.reference_point
    if scores is not None:  # the user's value may be a mapping, an array or a tensor
        state["reference_point"] = (settings.objectives.signs[: len(scores)] * scores).tolist()
    return state


def _serialize_accumulators(accumulators: Mapping[Any, ScoreAccumulator]) -> State:
    return {
        str(key): _get_fields(accumulator, _ACCUMULATOR_FIELDS)
        | {"series": [_get_fields(series, _SERIES_FIELDS) for series in accumulator.series]}
        for key, accumulator in accumulators.items()
    }


def _deserialize_accumulator(state: State) -> ScoreAccumulator:
    series = [ScoreSeries(**_to_arguments(entry, _SERIES_FIELDS)) for entry in state["series"]]
    return ScoreAccumulator(series=series, **_to_arguments(state, _ACCUMULATOR_FIELDS))


def _serialize_gaps(gaps: GapStatistics) -> State:
    return {"interior": list(gaps.interior.items()), "leading": list(gaps.leading.items())}


def _deserialize_gaps(state: State) -> GapStatistics:
    return GapStatistics(interior=dict(state["interior"]), leading=dict(state["leading"]))


def _serialize_history(history: History) -> State:
    return {
        "ids": list(history.row_by_trial_id),
        "columns": {key: history[name] for key, name in _HISTORY_COLUMNS.items()},
        "curves": {str(level): history.get_curve_scores(level) for level in history.curve_levels},
        "tallies": _serialize_accumulators(history.accumulators),
        "gaps": _serialize_gaps(history.gaps),
        "reach": history.max_continued_progress,
        "endings": history.ended_trial_count,
    }


def _deserialize_history(state: State, objectives: ObjectiveSpec, space: SearchSpace) -> History:
    columns = {_HISTORY_COLUMNS[key]: column for key, column in state["columns"].items()}
    curves = {int(level): scores for level, scores in state["curves"].items()}
    history = History(objectives, space)
    history.load_trials(state["ids"], columns, curves)
    history.accumulators = {
        int(row): _deserialize_accumulator(fields) for row, fields in state["tallies"].items()
    }
    history.gaps = _deserialize_gaps(state["gaps"])
    history.max_continued_progress = state["reach"]
    history.ended_trial_count = state["endings"]
    return history


def _serialize_optimizer(optimizer: Optimizer) -> State:
    fit = optimizer.surrogates.state
    saved_keys = {output: key for key, output in _OUTPUT_KEYS.items()}
    thetas = {saved_keys.get(output, str(output)): theta for output, theta in fit.thetas.items()}
    return {
        "surrogates": {"thetas": thetas, "fitted_at": fit.fitted_at, "fits": fit.fit_count},
        "summary": serialize_summary(fit.summary),
        "curves": {
            "thetas": list(optimizer.curve_surrogates.state.thetas.items()),
            "members": list(optimizer.curve_surrogates.state.members.items()),
            "fitted_at": optimizer.curve_surrogates.state.fitted_at,
        },
        "fidelity": {
            "fits": list(optimizer.fidelity_state.fits.items()),
            "level_counts": list(optimizer.fidelity_state.level_counts.items()),
        },
        "queue": [point.tolist() for point in optimizer.queue],
        "fallback_count": optimizer.fallback_count,
    }


def _restore_optimizer(optimizer: Optimizer, state: State) -> None:
    fit = state["surrogates"]
    thetas = {_OUTPUT_KEYS.get(key, int(key)): theta for key, theta in fit["thetas"].items()}
    summary = deserialize_summary(state["summary"])
    surrogate_state = SurrogateState(thetas, fit["fitted_at"], fit["fits"], summary)
    optimizer.surrogates.restore_state(surrogate_state)
    curves = state["curves"]
    optimizer.curve_surrogates.state = CurveFitState(
        dict(curves["thetas"]), dict(curves["members"]), curves["fitted_at"]
    )
    fits, level_counts = (dict(state["fidelity"][key]) for key in ("fits", "level_counts"))
    optimizer.fidelity_state.update(FidelityFitState(fits, level_counts))
    optimizer.queue = [np.array(point) for point in state["queue"]]
    optimizer.fallback_count = state["fallback_count"]


def _serialize_scheduler(state: SchedulerState) -> State:
    return {
        "decided_at": list(state.decided_at.items()),
        "resume_evidence": state.resume_evidence,
        "lost_progress": list(state.lost_progress.items()),
    }


def _deserialize_scheduler(state: State) -> SchedulerState:
    return SchedulerState(
        dict(state["decided_at"]), state["resume_evidence"], dict(state["lost_progress"])
    )


def serialize_rungs(rungs: RungTable) -> State:
    return {
        "outcomes": rungs.outcomes,
        "scores": {
            name: {"ids": list(rung), "rows": np.array(list(rung.values()))}
            for name, rung in rungs.scores.items()
        },
        "tallies": _serialize_accumulators(rungs.accumulators),
        "cut": sorted(rungs.stopped_trial_ids),
        "gaps": _serialize_gaps(rungs.gaps),
    }


def deserialize_rungs(state: State) -> RungTable:
    scores = {
        name: dict(zip(rung["ids"], rung["rows"].tolist(), strict=True))
        for name, rung in state["scores"].items()
    }
    accumulators = {
        trial_id: _deserialize_accumulator(fields) for trial_id, fields in state["tallies"].items()
    }
    gaps = _deserialize_gaps(state["gaps"])
    return RungTable(state["outcomes"], scores, accumulators, set(state["cut"]), gaps)


def check_pickle_version(state: State, class_name: str, supported_version: int) -> None:
    """Raise unless `state` comes from a `__getstate__` that this release can read."""
    if "version" not in state:
        raise StateError(
            f"This {class_name} was pickled by kendo-tune 0.2.0 or earlier. Run "
            "`kendo-tune migrate DIR` on its experiment directory."
        )
    if state["version"] > supported_version:
        raise StateError(
            f"This {class_name} has pickle version {state['version']}, from a newer kendo-tune; "
            f"this version reads up to {supported_version}. Upgrade kendo-tune."
        )
