"""The data of the interactive views, as JSON values for `views.js`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from kendo_tune.ray_adapter.curves import LearningCurve
from kendo_tune.ray_adapter.results import ExperimentResults
from kendo_tune.report.section import compute_axis_range, decode_value, format_value
from kendo_tune.report.trials import STATUSES, TrialRecords
from kendo_tune.space.search_space import SearchSpace
from kendo_tune.trials.objectives import ObjectiveSpec

_MAX_CURVE_POINTS = 120_000  # of all curves together; longer curves are downsampled
_MIN_POINTS_PER_CURVE, _MAX_POINTS_PER_CURVE = 6, 300
_MAX_AXES = 24  # parameters in the parallel coordinates, the most important ones
_MAX_OPTION_TICKS, _RANGE_TICK_COUNT = 12, 5
_MAX_CELL_LENGTH = 200  # characters of a config value
_MAX_EXACT_INTEGER = 2**53  # in JavaScript


def build_view_data(
    results: ExperimentResults,
    records: TrialRecords,
    best_rows: np.ndarray,
    ranked_names: Sequence[str],
) -> dict[str, Any]:
    """Return the trials by column. `ranked_names` orders the parameters by importance."""
    history, objectives = results.history, results.history.objectives
    metrics = [outcome.metric for outcome in objectives.outcomes]
    outcome_indices = [metrics.index(metric) for metric in dict.fromkeys(metrics)]
    point_count = _MAX_CURVE_POINTS // max(len(records.rows) * len(outcome_indices), 1)
    point_count = min(max(point_count, _MIN_POINTS_PER_CURVE), _MAX_POINTS_PER_CURVE)
    columns = []
    for name, column in records.table.items():
        cells, is_config = list(map(_convert_cell, column)), str(name).startswith("config/")
        if not (is_config and len(cells) > 1 and len(set(cells)) == 1):  # omit constants
            label = str(name).removeprefix("config/")
            columns.append({"name": label, "isConfig": is_config, "cells": cells})
    space = history.space
    unit = space.encoding.to_unit(history["point"][records.rows]).clip(0, 1)
    ranks = {name: rank for rank, name in enumerate(dict.fromkeys(ranked_names))}
    order = sorted(range(unit.shape[1]), key=lambda i: ranks.get(space.parameters[i].name, 0))
    is_best = np.isin(records.rows, best_rows) & ~records.failed_mask
    is_valid = history.valid_mask[records.rows] & ~records.failed_mask
    scores = np.where(is_valid, history.mean_scores[records.rows, 0], np.nan)
    return {
        "statusNames": STATUSES,
        "ids": records.trial_ids,
        "statuses": records.statuses.tolist(),
        "isBest": is_best.tolist(),
        "isValid": is_valid.tolist(),
        "bestValues": _round_values(objectives.signs[0] * np.fmax.accumulate(scores), 9),
        "timeAttr": objectives.time_attr,
        "objectiveCount": objectives.objective_count,
        "metrics": [
            _build_metric(records, objectives, index, point_count, is_best)
            for index in outcome_indices
        ],
        "axes": [_build_axis(space, index, unit[:, index]) for index in order[:_MAX_AXES]],
        "columns": columns,
    }


def _build_metric(
    records: TrialRecords,
    objectives: ObjectiveSpec,
    index: int,
    point_count: int,
    is_best: np.ndarray,
) -> dict[str, Any]:
    (name, sign, _), is_trade_off = objectives.outcomes[index], objectives.objective_count > 1
    curves = [_downsample_curve(curves[index], point_count) for curves in records.curves]
    is_usable, values = ~records.failed_mask, records.values[:, index]
    usable_curves = [curve.values for curve, keep in zip(curves, is_usable, strict=True) if keep]
    first_values = [curve[0] for curve in usable_curves if len(curve)]
    is_shown = None
    if is_trade_off:  # show the whole Pareto front, and every value of a fixed size or latency
        is_constant = not any(len(curve) and np.ptp(curve) for curve in usable_curves)
        is_shown = (is_usable if is_constant else is_best)[is_usable]
    value_range = compute_axis_range(values[is_usable], sign, required_mask=is_shown)
    curve_values = np.concatenate([values[is_usable], *usable_curves])
    curve_range = compute_axis_range(curve_values, sign, np.array(first_values))
    if not is_usable.all():
        value_range, curve_range = (r.extend_worse_end(sign) for r in (value_range, curve_range))
    return {
        "name": name,
        "sign": int(sign),
        "values": _round_values(values, 9),
        "valueRange": value_range._asdict(),
        "curveRange": curve_range._asdict(),
        "curves": [[_round_values(x, 9), _round_values(y, 6)] for x, y in curves],
    }


def _downsample_curve(curve: LearningCurve, point_count: int) -> LearningCurve:
    """Return about `point_count` finite points: densest at the start, and with both extremes."""
    is_finite = np.isfinite(curve.values)
    progress, values = curve.progress[is_finite], curve.values[is_finite]
    if len(values) <= point_count:
        return LearningCurve(progress, values)
    spaced = np.rint(np.linspace(0, 1, point_count - 2) ** 1.5 * (len(values) - 1)).astype(int)
    indices = np.union1d(spaced, [values.argmin(), values.argmax()])
    return LearningCurve(progress[indices], values[indices])


def _round_values(values: np.ndarray, digits: int) -> list[float | None]:
    return [float(f"{v:.{digits}g}") if math.isfinite(v) else None for v in values.tolist()]


def _convert_cell(value: Any) -> float | str | None:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, Real) and not isinstance(value, bool):
        is_exact = isinstance(value, float) or abs(float(value)) < _MAX_EXACT_INTEGER
        return float(value) if is_exact and math.isfinite(value) else str(value)
    return (
        value if isinstance(value, str) and "/" in value else format_value(value)[:_MAX_CELL_LENGTH]
    )


def _build_axis(space: SearchSpace, index: int, unit: np.ndarray) -> dict[str, Any]:
    """Return a parameter's name, each trial's unit coordinate, and labelled ticks."""
    parameter, encoding = space.parameters[index], space.encoding
    is_enumerated = encoding.sizes[index] <= _MAX_OPTION_TICKS or not parameter.ordered
    tick_count = (
        min(encoding.sizes[index], _MAX_OPTION_TICKS) if is_enumerated else _RANGE_TICK_COUNT
    )
    spacing = np.geomspace if parameter.log and not is_enumerated else np.linspace
    ticks = np.ones((int(tick_count), len(space.parameters)))
    ticks[:, index] = spacing(parameter.low, parameter.high, int(tick_count))
    ticks = encoding.round_to_grid(ticks)
    labels = [decode_value(space, index, value) for value in ticks[:, index]]
    # Enough digits to tell the ticks of a narrow range apart.
    for digits in range(3, 10):
        texts = [f"{v:.{digits}g}" if isinstance(v, float) else format_value(v) for v in labels]
        if len(set(texts)) == len(texts):
            break
    return {
        "name": parameter.name,
        "positions": _round_values(unit, 4),
        "ticks": list(zip(_round_values(encoding.to_unit(ticks)[:, index], 4), texts, strict=True)),
    }
