"""Read trials from the rows of a DataFrame. The result does not depend on the order of the rows."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Hashable, Mapping, Sequence
from datetime import timedelta
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kendo_tune.space.encoding import hash_points
from kendo_tune.space.search_space import Config, SearchSpace
from kendo_tune.trials.cell_parser import CellParser, parse_numeric_string
from kendo_tune.trials.end_reason import EndReason
from kendo_tune.trials.objectives import Names, ObjectiveSpec, to_float
from kendo_tune.trials.table_columns import READ_CSV_HINT, TableColumns
from kendo_tune.trials.warm_start import ExternalTrial, generate_evaluated_id

_STATE_COLUMNS = ("state", "status")
# The states of Optuna, W&B, MLflow and Tune. Tune's TERMINATED includes a scheduler's stops.
_COMPLETED_STATES = {"COMPLETE", "COMPLETED", "FINISHED"}
_CRASHED_STATES = {"FAIL", "FAILED", "CRASHED", "ERROR"}
_UNFINISHED_STATES = {"PRUNED", "KILLED", "PREEMPTED", "PREEMPTING", "RUNNING", "PAUSED"}
_UNFINISHED_STATES |= {"WAITING", "PENDING", "SCHEDULED"}
_TRIAL_ID_COLUMNS = ("trial_id", "run_id", "id")  # in order of precedence
# With time_attr, these order the rows of one trial. A retry repeats a step at a later timestamp.
_ORDER_COLUMNS = ("_step", "step", "epoch", "timestamp", "_timestamp")
Result = dict[str, Any]


class TrialTable(NamedTuple):
    """A DataFrame of trials, which can be read once the space and the objectives are known."""

    frame: pd.DataFrame
    objective_columns: Names = None  # by default inferred from the metric names


class _Row(NamedTuple):
    position: int
    result: Result  # without blank cells
    states: set[str]


def read_configs(frame: pd.DataFrame, space: SearchSpace) -> list[Config]:
    """Return the config of every row. Raises `ValueError` if a row has no valid config."""
    columns = TableColumns(frame)
    cells = _read_cells(columns, columns.find_parameter_columns(space), len(frame))
    points, errors = _parse_points(cells, space)
    for index, error in zip(frame.index, errors, strict=True):
        if error:
            raise ValueError(f"Row {index!r} has no valid config: {error}.")
    return [space.to_unresolved_config(point) for point in points]


def read_trials(
    table: TrialTable, space: SearchSpace, objectives: ObjectiveSpec
) -> tuple[list[tuple[Hashable, ExternalTrial]], list[tuple[Hashable, str]]]:
    """Return `(row index, trial)` pairs, and `(row index, reason)` pairs of the skipped rows."""
    labels, columns = table.frame.index.tolist(), TableColumns(table.frame)
    if not labels:
        raise ValueError("The table has 0 rows; expected at least 1.")
    parameter_columns = columns.find_parameter_columns(space)
    metric_columns = columns.find_metric_columns(objectives, table.objective_columns)
    parameter_names = list(parameter_columns.values())
    config_cells = _read_cells(columns, parameter_columns, len(labels))
    metric_cells = _read_cells(columns, metric_columns, len(labels))
    states = _read_states(columns, parameter_names, len(labels))
    curve_ids, sort_keys = _read_curve_keys(columns, parameter_names, objectives, len(labels))
    points, errors = _parse_points(config_cells, space)
    point_keys = hash_points(points)

    curves: dict[Hashable, list[_Row]] = {}
    skipped: dict[int, str] = {}  # by position
    for position, cells in enumerate(metric_cells):
        if all(map(_is_missing, [*config_cells[position].values(), *cells.values()])):
            continue
        try:
            if errors[position]:
                raise ValueError(errors[position])
            result = _parse_result(cells, metric_columns, objectives)
        except ValueError as error:
            skipped[position] = str(error)
            continue
        curve_id = curve_ids[position]
        key = position if curve_id is None else (curve_id, point_keys[position])
        curves.setdefault(key, []).append(_Row(position, result, states[position]))

    trials = []
    for rows in curves.values():
        if len(rows) > 1:
            rows.sort(key=lambda r: (sort_keys[r.position], repr(r.result), sorted(r.states)))
        position = rows[-1].position
        try:
            results, end_reason = _read_curve(rows, metric_columns, objectives)
        except ValueError as error:
            skipped |= {row.position: str(error) for row in rows}
            continue
        config = space.to_unresolved_config(points[position])
        trial = ExternalTrial(generate_evaluated_id(), config, results, end_reason)
        trials.append((_compute_sort_key(trial, point_keys[position], objectives), position, trial))
    if skipped and not trials:
        cause = skipped[min(skipped)]
        raise ValueError(f"No row of the table is usable (first cause: {cause}). {READ_CSV_HINT}")
    _check_objective_values([trial for *_, trial in trials], metric_columns, objectives)
    return (
        [(labels[position], trial) for _, position, trial in sorted(trials)],
        [(labels[position], cause) for position, cause in sorted(skipped.items())],
    )


def _compute_sort_key(
    trial: ExternalTrial, point_key: bytes, objectives: ObjectiveSpec
) -> tuple[float, bytes]:
    """Order trials canonically, as suggestions depend on the order: best first, then by hash."""
    score = objectives.compute_scores(trial.reports[-1])[0] if trial.reports else math.nan
    content = point_key + repr((trial.reports, int(trial.end_reason))).encode()
    return math.inf if math.isnan(score) else -score, hashlib.sha256(content).digest()


def _is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def _read_cells(
    columns: TableColumns, names: Mapping[str, str], row_count: int
) -> list[dict[str, Any]]:
    """Return each row's `{key: cell}`, given `{key: column name}`. Blank cells are omitted."""
    rows: list[dict[str, Any]] = [{} for _ in range(row_count)]
    for key, name in names.items():
        for row, cell in zip(rows, columns.read_cells(name), strict=True):
            if cell is not None:
                row[key] = cell
    return rows


def _parse_points(
    rows: Sequence[dict[str, Any]], space: SearchSpace
) -> tuple[np.ndarray, list[str]]:
    """Return each row's point, and its error message, which is empty if its config is valid."""
    configs = [{path: cell for path, cell in row.items() if not _is_missing(cell)} for row in rows]
    points, results = space.parse_configs(configs, CellParser)
    return points, ["; ".join(result.errors) for result in results]


def _read_states(columns: TableColumns, excluded: Sequence[str], row_count: int) -> list[set[str]]:
    """Return each row's states: an export may also have a state column that the user logged."""
    names = [name for expected in _STATE_COLUMNS for name in columns.find_names(expected)]
    rows = _read_cells(columns, {name: name for name in names if name not in excluded}, row_count)
    # A cell may be an enum member, or the string of one.
    return [
        {str(getattr(cell, "name", cell)).split(".")[-1].strip().upper() for cell in row.values()}
        for row in rows
    ]


def _read_curve_keys(
    columns: TableColumns, excluded: Sequence[str], objectives: ObjectiveSpec, row_count: int
) -> tuple[Sequence[str | None], Sequence[tuple[float, ...]]]:
    """Return each row's trial id, or None if it is a whole trial, and its sort key in the trial."""
    id_names = [name for expected in _TRIAL_ID_COLUMNS for name in columns.find_names(expected)]
    id_name = next((name for name in id_names if name not in excluded), None)
    metrics = dict.fromkeys(["training_iteration", objectives.time_attr, *_ORDER_COLUMNS])
    order_names = [name for m in metrics if (name := columns.find_metric_column(m, excluded))]
    if id_name is None or not order_names:
        return [None] * row_count, [()] * row_count
    steps = np.array([list(map(to_float, columns.read_cells(name))) for name in order_names])
    ids = [None if _is_missing(cell) else str(cell) for cell in columns.read_cells(id_name)]
    # A row without a step, such as a final evaluation, is last.
    return ids, list(map(tuple, np.where(np.isnan(steps), np.inf, steps).T.tolist()))


def _parse_result(cells: Result, columns: Mapping[str, str], objectives: ObjectiveSpec) -> Result:
    result = {}
    for metric, cell in cells.items():
        value = cell.total_seconds() if isinstance(cell, timedelta) else parse_numeric_string(cell)
        if not isinstance(value, Real | np.bool_):
            raise ValueError(f"{columns[metric]!r} must be a number, not {value!r}")
        # pandas fills absent values with NaN, so only an objective's NaN can mean divergence.
        if metric in objectives.metrics or not math.isnan(value):
            result[metric] = float(value)
    return result


def _read_curve(
    rows: Sequence[_Row], columns: Mapping[str, str], objectives: ObjectiveSpec
) -> tuple[list[Result], EndReason]:
    """Return a trial's results and end reason, or raise if it has no final value."""
    results, states = [row.result for row in rows], rows[-1].states
    has_progress = any(objectives.time_attr in result for result in results)
    if states & _CRASHED_STATES:
        # Without its progress, the last value of a crashed trial would be modelled as final.
        return results if has_progress else [], EndReason.CRASHED
    if unfinished := states & _UNFINISHED_STATES:
        raise ValueError(f"its state is {min(unfinished)}, so it has no final value")
    is_completed = bool(states & _COMPLETED_STATES)
    for metric in objectives.metrics:
        if not any(metric in result for result in results):
            if not is_completed:
                raise ValueError(f"{columns[metric]!r} is blank")
            results[-1][metric] = math.nan
        _drop_trailing_gap(results, metric)
    return results, EndReason.COMPLETED if is_completed or not has_progress else EndReason.UNKNOWN


def _drop_trailing_gap(results: Sequence[Result], metric: str) -> None:
    """Remove the final NaN values of `metric` if an earlier gap in `results` is as long."""
    reported = [i for i, result in enumerate(results) if not _is_missing(result.get(metric))]
    if not reported:
        return
    max_interval = max(end - start for start, end in pairwise([-1, *reported]))
    if len(results) - reported[-1] <= max_interval:
        for result in results[reported[-1] + 1 :]:
            result.pop(metric, None)


def _check_objective_values(
    trials: Sequence[ExternalTrial], columns: Mapping[str, str], objectives: ObjectiveSpec
) -> None:
    """Raise if an objective is NaN in every row, which suggests the wrong column."""
    results = [r for t in trials if t.end_reason != EndReason.CRASHED for r in t.reports]
    for metric in objectives.metrics:
        if results and all(_is_missing(result.get(metric)) for result in results):
            raise ValueError(
                f"No row of the table has a value for {columns[metric]!r}. Name the objective's "
                f"column with metric=... {READ_CSV_HINT}"
            )
