"""Find the parameter and metric columns in the exports of Tune, Optuna, W&B and MLflow."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from kendo_tune.space.parameters import join_path
from kendo_tune.space.search_space import SearchSpace
from kendo_tune.trials.cell_parser import parse_container_string
from kendo_tune.trials.objectives import Names, ObjectiveSpec

READ_CSV_HINT = "If pandas misread the file, pass sep, decimal or skiprows to read_csv."
# Both in order of precedence. In a column name, "." is equivalent to "/".
_PARAMETER_PREFIXES = ("config/", "params/", "params_", "")
_METRIC_PREFIXES = ("metrics/", "summary/", "values_", "value_", "", "user_attrs_")
_DICT_COLUMNS = ("config", "params", "metrics", "summary")  # whose cells may be dicts
_MAX_LISTED_COLUMNS = 30  # column names in an error message


class TableColumns:
    """The columns of a DataFrame by flat name, with its named index levels and its dict cells."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self._columns: dict[str, list[pd.Series]] = {}
        for label, column in frame.items():
            levels = label if isinstance(label, tuple) else (label,)
            name = "_".join(map(str, levels)).removesuffix("_").strip()
            self._columns.setdefault(name, []).append(column)
        for level, label in enumerate(frame.index.names):
            if isinstance(label, str):
                self._columns.setdefault(label, [pd.Series(frame.index.get_level_values(level))])
        for name in _DICT_COLUMNS:
            if name in self._columns:
                self._expand_dict_column(name)
        self._names_by_key: dict[str, list[str]] = {}
        for name in self._columns:
            self._names_by_key.setdefault(_normalise_name(name), []).append(name)

    def _expand_dict_column(self, name: str) -> None:
        cells = [parse_container_string(cell) for cell in self.read_cells(name)]
        rows = [dict(_flatten_dict(cell, name)) if isinstance(cell, dict) else {} for cell in cells]
        paths = dict.fromkeys(path for row in rows for path in row)
        if paths:
            del self._columns[name]
        for path in paths:
            column = pd.Series([row.get(path) for row in rows], dtype=object)
            self._columns.setdefault(path, [column])

    def read_cells(self, name: str) -> list[Any]:
        """Return a column's cells, with None for a blank cell and NaN for other missing values."""
        column, *duplicates = self._columns[name]
        if duplicates:
            raise ValueError(f"The table has two columns named {name!r}.")
        cells: list[Any] = []
        for cell, is_na in zip(column.tolist(), column.isna().tolist(), strict=True):
            if cell is None or (isinstance(cell, str) and not cell.strip()):
                cells.append(None)
            else:
                cells.append(float("nan") if is_na else cell)
        return cells

    def find_names(self, expected: str) -> list[str]:
        """Return the columns named `expected` but for case and separators, an exact match first."""
        names = self._names_by_key.get(_normalise_name(expected), [])
        return sorted(names, key=lambda name: name.replace(".", "/") != expected.replace(".", "/"))

    def find_metric_column(self, metric: str, excluded: Sequence[str] = ()) -> str | None:
        names = (name for prefix in _METRIC_PREFIXES for name in self.find_names(prefix + metric))
        return next((name for name in names if name not in excluded), None)

    def find_parameter_columns(self, space: SearchSpace) -> dict[str, str]:
        """Return `{path in the config: column name}`, for the first prefix that has them all.

        If parameter columns are prefixed, the other columns are metrics, whatever their names.
        """
        required = space.required_names
        matches = []
        for prefix in _PARAMETER_PREFIXES:
            columns = self._match_paths(space, prefix)
            missing = [
                name for name in required if not any(_are_overlapping(name, p) for p in columns)
            ]
            if not missing:
                return columns
            matches.append(missing)
        raise ValueError(
            f"The table has no column for {min(matches, key=len)}; it has {self._list_names()}. "
            f"{READ_CSV_HINT}"
        )

    def _match_paths(self, space: SearchSpace, prefix: str) -> dict[str, str]:
        paths = {parameter.name: None for parameter in space.parameters}
        for parameter in space.parameters:
            for option in parameter.options:
                if isinstance(option, dict):
                    paths |= {path: None for path, _ in _flatten_dict(option, parameter.name)}
        # The cell of an ancestor holds a list or a dict.
        ancestors = {path[:i]: None for path in paths for i, c in enumerate(path) if c == "/"}
        columns: dict[str, str] = {}
        for path in paths | ancestors:
            for name in self.find_names(prefix + path):
                # Two parameters may differ only in case.
                if name[len(prefix) :] == path or name[len(prefix) :] not in paths:
                    columns.setdefault(path, name)
        choice_prefixes = tuple(f"{p.name}/" for p in space.parameters if not p.ordered)
        for name in sorted(self._columns.keys() - columns.values()):
            path = name.replace(".", "/")
            if not path.startswith(prefix):
                continue
            path = path.removeprefix(prefix)
            # Optuna's define-by-run names are flat, so match them to a unique nested path.
            nested_paths = [known for known in paths if known.endswith(f"/{path}")]
            if len(nested_paths) == 1:
                columns.setdefault(nested_paths[0], name)
            elif path.startswith(choice_prefixes):  # a key of a branch that the space lacks
                columns.setdefault(path, name)
        return columns

    def find_metric_columns(
        self, objectives: ObjectiveSpec, objective_columns: Names
    ) -> dict[str, str]:
        """Return `{metric: column name}` for the objectives and for the other metrics present."""
        explicit = [objective_columns] if isinstance(objective_columns, str) else objective_columns
        if explicit is not None and len(explicit) != objectives.objective_count:
            raise ValueError(
                f"metric must name a column for each of {list(objectives.metrics)}; "
                f"got {objective_columns!r}."
            )
        # Optuna's columns for objectives without a name.
        numbered = sorted(name for name in self._columns if re.fullmatch(r"values_\d", name))
        positional = self.find_names("value")[:1] if objectives.objective_count == 1 else numbered
        columns = {}
        for index, metric in enumerate(objectives.metrics):
            expected = explicit[index] if explicit else metric
            is_exact = explicit and expected in self._columns
            name = expected if is_exact else self.find_metric_column(expected)
            if name is None and not explicit and len(positional) == objectives.objective_count:
                name = positional[index]
            if name is None:
                raise ValueError(
                    f"The table has no column {expected!r}; it has {self._list_names()}. "
                    f"Name the objective's column with metric=... {READ_CSV_HINT}"
                )
            columns[metric] = name
        others = [outcome.metric for outcome in objectives.outcomes]
        for other in filter(None, [*others, objectives.time_attr, objectives.cost_metric]):
            if name := self.find_metric_column(other):
                columns.setdefault(other, name)
        return columns

    def _list_names(self) -> list[str]:
        return list(self._columns)[:_MAX_LISTED_COLUMNS]


def _normalise_name(name: str) -> str:
    return name.replace(".", "/").replace(" ", "_").casefold()


def _are_overlapping(first: str, second: str) -> bool:
    """Whether two paths are equal, or one is an ancestor of the other."""
    return f"{first}/".startswith(f"{second}/") or f"{second}/".startswith(f"{first}/")


def _flatten_dict(node: dict[Any, Any], path: str) -> Iterator[tuple[str, Any]]:
    for key, child in node.items():
        if isinstance(child, dict) and child:
            yield from _flatten_dict(child, join_path(path, key))
        else:
            yield join_path(path, key), child
