"""Matplotlib figures of the report. Matplotlib is optional, so it is imported on first use."""

from __future__ import annotations

import io
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from kendo_tune.report.section import AxisRange, compute_axis_range, decode_value, format_value
from kendo_tune.space.search_space import SearchSpace

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BLUE, _LIGHT_BLUE, _GREY, _RED = "#1f5fa8", "#a9c6e8", "#9aa3ad", "#c8372d"
_RC_PARAMS: Any = {
    "svg.fonttype": "none",  # the browser renders the text, so any writing system works
    "svg.hashsalt": "kendo-tune",  # deterministic element IDs
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_LEGEND_OPTIONS: Any = {"loc": "outside upper right", "ncols": 2, "frameon": False}
_MAX_GRID_COLUMNS = 3  # subplots in one row
_MAX_BARS = 15  # parameters in the importance plot
_MAX_TICKS = 20  # labelled options on one axis
_MAX_VECTOR_MARKERS = 1000  # larger scatter plots are rasterised to limit the SVG's size
_MIN_SVG_SCALE = 0.75  # on a narrower screen, a figure scrolls instead of shrinking further


@contextmanager
def use_report_style() -> Iterator[None]:
    """Apply the report's rcParams; figures must be both built and rendered in this context."""
    import matplotlib

    with matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        yield


def render_svg(figure: Figure) -> str:
    """Return the figure as an inline `<svg>` element, without XML prolog or metadata."""
    buffer, metadata = io.StringIO(), dict.fromkeys(["Creator", "Date", "Format", "Type"])
    figure.savefig(buffer, format="svg", metadata=metadata)
    min_width = _MIN_SVG_SCALE * 72 * figure.get_figwidth()
    return f'<svg style="min-width:{min_width:.0f}px"' + buffer.getvalue().partition("<svg")[2]


def _format_label(value: Any, max_length: int = 28) -> str:
    """Truncate a value's text in the middle, and escape `$` so that it is not mathtext."""
    text = "".join(char if char.isprintable() else " " for char in format_value(value))
    if len(text) > max_length:
        half = max_length // 2
        text = f"{text[:half]}…{text[1 - half :]}"
    return text.replace("$", r"\$")


def _create_subplots(count: int, height: float = 2.4, **options: Any) -> tuple[Figure, list[Any]]:
    from matplotlib.figure import Figure

    column_count, row_count = min(count, _MAX_GRID_COLUMNS), math.ceil(count / _MAX_GRID_COLUMNS)
    width = 6.4 if count == 1 else 3 * column_count
    figure = Figure((width, height * row_count), layout="constrained")
    subplots = list(figure.subplots(row_count, column_count, squeeze=False, **options).flat)
    for unused in subplots[count:]:
        unused.remove()
    return figure, subplots[:count]


def _choose_scale(values: np.ndarray) -> str:
    return "log" if compute_axis_range(values, 1).is_log else "linear"


def _set_range(axes: Any, axis_name: str, axis_range: AxisRange) -> None:
    low, high, is_log = axis_range
    _set_scale(axes, axis_name, "log" if is_log else "linear")
    margin = 0.05 * (high - low)
    limits = (low / 1.3, high * 1.3) if is_log else (low - margin, high + margin)
    axes.set(**{f"{axis_name}lim": limits})


def _set_scale(axes: Any, axis_name: str, scale: str) -> None:
    axes.set(**{f"{axis_name}scale": scale})
    if scale == "log":  # the labels of minor ticks would overlap
        axes.tick_params(axis_name, which="minor", labelbottom=False, labelleft=False)


def _set_option_ticks(axis: Any, options: Sequence[Any]) -> None:
    ticks = range(0, len(options), 1 + len(options) // _MAX_TICKS)
    labels = [_format_label(options[tick], max_length=14) for tick in ticks]
    if axis.axis_name == "x" and len("".join(labels)) > 24:  # too long to fit horizontally
        axis.set_ticks(ticks, labels, rotation=35, ha="right")
    else:
        axis.set_ticks(ticks, labels)


def _draw_points(axes: Any, x: np.ndarray, y: np.ndarray, **options: Any) -> None:
    options = {"marker": ".", "color": _GREY} | options
    axes.plot(x, y, **options, linestyle="", rasterized=len(x) > _MAX_VECTOR_MARKERS)


def plot_progress(
    name: str, counts: np.ndarray, best_values: np.ndarray, sign: int, trials: pd.DataFrame | None
) -> Figure:
    """Plot the best value after each of `counts` trials and, if given, every trial.

    Args:
        trials: The columns `number`, `value` and `status`. Values beyond the axis, and missing
            ones, are drawn at its worse end.
    """
    figure, [axes] = _create_subplots(1, 3)
    if trials is not None:
        is_failed = trials["status"].isin(("diverged", "crashed"))
        value_range = compute_axis_range(trials["value"][~is_failed].to_numpy(), sign)
        low, high, _ = value_range = value_range.extend_worse_end(sign)
        _set_range(axes, "y", value_range)
        values = trials["value"].clip(low, high).fillna(low if sign > 0 else high)
        is_finished = trials["status"] == "finished"
        for mask, style in (
            (is_finished, {"label": "fully trained", "color": _BLUE}),
            (~is_finished & ~is_failed, {"label": "not fully trained"}),
            (is_failed, {"label": "failed", "color": _RED, "marker": "x", "markersize": 4}),
        ):
            if mask.any():
                _draw_points(
                    axes, trials["number"][mask].to_numpy(), values[mask].to_numpy(), **style
                )
    axes.step(counts, best_values, where="post", color=_BLUE, label="best so far")
    axes.set(xlabel="trials started", ylabel=_format_label(name))
    figure.legend(**_LEGEND_OPTIONS | {"ncols": 4})
    return figure


def plot_pareto_front(metrics: Sequence[str], valid: np.ndarray, front: np.ndarray) -> Figure:
    """Plot the values of the valid and of the Pareto-optimal trials, for each pair of metrics."""
    pairs = list(itertools.combinations(range(len(metrics)), 2))
    figure, subplots = _create_subplots(len(pairs), 3.2 if len(pairs) == 1 else 2.6)
    front_style = {"color": _BLUE, "marker": "o", "markersize": 4, "label": "Pareto front"}
    for axes, (i, j) in zip(subplots, pairs, strict=True):
        _draw_points(axes, valid[:, i], valid[:, j], label="valid trial")
        _draw_points(axes, front[:, i], front[:, j], **front_style)
        axes.set(xlabel=_format_label(metrics[i]), xscale=_choose_scale(valid[:, i]))
        axes.set(ylabel=_format_label(metrics[j]), yscale=_choose_scale(valid[:, j]))
    figure.legend(handles=subplots[0].lines, **_LEGEND_OPTIONS)
    return figure


def plot_importance(table: pd.DataFrame) -> Figure:
    table = table[:_MAX_BARS][::-1]
    figure, [axes] = _create_subplots(1, 0.9 + 0.28 * len(table))
    ticks = np.arange(len(table))
    axes.barh(ticks, table["total"], color=_LIGHT_BLUE, label="with interactions")
    axes.barh(ticks, table["alone"], color=_BLUE, label="alone")
    axes.hlines(ticks, table["total low"], table["total high"], color="black", linewidth=1)
    axes.set_yticks(ticks, list(map(_format_label, table["parameter"])))
    axes.set_xlabel(f"share of the importance for {_format_label(table['metric'].iloc[0])}")
    figure.legend(**_LEGEND_OPTIONS)
    return figure


def plot_partial_dependence(
    curves: Sequence[pd.DataFrame], scales: Sequence[str], value_range: AxisRange
) -> Figure:
    """Plot one curve for each parameter; its scale is "linear", "log" or "categorical"."""
    figure, subplots = _create_subplots(len(curves), sharey=True)
    for axes, curve, scale in zip(subplots, curves, scales, strict=True):
        if scale == "categorical":
            ticks = np.arange(len(curve))
            axes.vlines(ticks, curve["low"], curve["high"], color=_LIGHT_BLUE, linewidth=5)
            axes.plot(ticks, curve["mean"], "o", color=_BLUE)
            _set_option_ticks(axes.xaxis, list(curve["value"]))
            axes.margins(x=0.15)
        else:
            values = curve["value"].astype(float)
            axes.fill_between(values, curve["low"], curve["high"], color=_LIGHT_BLUE, linewidth=0)
            axes.plot(values, curve["mean"], color=_BLUE)
            _set_scale(axes, "x", scale)
        axes.set_xlabel(_format_label(curve["parameter"][0]))
    _set_range(subplots[0], "y", value_range)
    for axes in subplots[::_MAX_GRID_COLUMNS]:
        axes.set_ylabel(_format_label(curves[0]["metric"][0]))
    return figure


def plot_failures(
    space: SearchSpace, indices: Sequence[int], points: np.ndarray, failed: np.ndarray
) -> Figure:
    """Plot the trials over two parameters, or over one parameter and the trial number."""
    figure, [axes] = _create_subplots(1, 3.2)
    rng, columns = np.random.default_rng(len(points)), []
    for axis_name, index in zip("xy", indices, strict=False):
        parameter, column = space.parameters[index], points[:, index]
        axes.set(**{f"{axis_name}label": _format_label(parameter.name)})
        _set_scale(axes, axis_name, "log" if parameter.log else "linear")
        if parameter.options:
            column = column + rng.uniform(-0.2, 0.2, len(column))  # jitter separates the markers
            options = [decode_value(space, index, i) for i in range(len(parameter.options))]
            _set_option_ticks(getattr(axes, f"{axis_name}axis"), options)
        columns.append(column)
    if len(columns) == 1:
        columns.append(np.arange(len(points)) + 1)
        axes.set_ylabel("trial")
    x, y = columns
    _draw_points(axes, x[~failed], y[~failed], label="no failure")
    _draw_points(axes, x[failed], y[failed], color=_RED, marker="x", markersize=4, label="failed")
    figure.legend(**_LEGEND_OPTIONS)
    return figure


def plot_leave_one_out(
    metric: str, sign: int, values: np.ndarray, is_forecast: np.ndarray, predictions: np.ndarray
) -> Figure:
    """Plot the `(3, n)` leave-one-out medians and 95% intervals against the final `values`."""
    figure, [axes] = _create_subplots(1, 3.2)
    median, *interval = predictions
    axes.vlines(values, *interval, color=_LIGHT_BLUE, linewidth=1)
    value_range = compute_axis_range(values, sign)
    axes.plot(value_range[:2], value_range[:2], color=_GREY, linewidth=1)
    _draw_points(
        axes, values[~is_forecast], median[~is_forecast], color=_BLUE, label="fully trained"
    )
    label = f"observed {_format_label(metric)}"
    if is_forecast.any():
        style = {"marker": "o", "markersize": 4, "fillstyle": "none", "color": _GREY}
        style["label"] = "forecast from a partial curve"
        _draw_points(axes, values[is_forecast], median[is_forecast], **style)
        label = f"final {_format_label(metric)}, measured or forecast"
        figure.legend(**_LEGEND_OPTIONS)
    axes.set(xlabel=label, ylabel="leave-one-out prediction")
    for axis_name in "xy":
        _set_range(axes, axis_name, value_range)
    return figure
