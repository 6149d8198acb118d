"""Plot the results of the paper's experiments."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.paper import plan
from benchmarks.paper.problems import SETTINGS
from benchmarks.paper.scores import UNITS, Scores, get_ranking_groups
from benchmarks.paper.tables import get_weight_history


def save_figures(scores: Scores, output_directory: Path) -> None:
    ranks = Figure((11, 6.5), layout="constrained")
    for panels, (setting, names) in zip(ranks.subplots(2, 3).T, SETTINGS.items(), strict=True):
        methods = plan.CHEAP_METHODS[setting] + plan.EXPENSIVE_METHODS[setting]
        _plot_curves(scores, setting, names, methods).savefig(output_directory / f"{setting}.png")
        variants = ["paper", *plan.ABLATIONS[setting]]
        _plot_curves(scores, setting, plan.ABLATION_PROBLEMS[setting], variants).savefig(
            output_directory / f"{setting}-ablations.png"
        )
        groups = get_ranking_groups(setting)
        for axes, group in zip(panels, groups, strict=True):
            group_problems, group_methods = groups[group]
            group_ranks = scores.compute_ranks(setting, group_problems, group_methods)
            for index, method in enumerate(group_methods):
                _plot_mean_and_error(axes, group_ranks[:, index], method, methods.index(method))
            axes.set(title=f"{setting}, {group}", xlabel="iteration", ylabel="average rank")
            axes.legend(fontsize=7, ncols=2)
    ranks.savefig(output_directory / "ranks.png", dpi=85)

    weights = Figure((11, 6), layout="constrained")
    for panels, (setting, names) in zip(
        weights.subplots(2, 3).T, plan.ABLATION_PROBLEMS.items(), strict=True
    ):
        for axes, name in zip(panels, names, strict=True):
            history = get_weight_history(scores, setting, name, "paper")
            for m, kernel in enumerate(("rbf", "matern32", "matern52")):
                _plot_mean_and_error(axes, history[:, :, m], kernel, m)
            axes.set(title=f"{setting}, {name}", xlabel="iteration", ylabel="weight")
            axes.legend()
    weights.savefig(output_directory / "weights.png")


def _plot_curves(scores: Scores, setting: str, names: list[str], methods: list[str]) -> Figure:
    row_count = math.ceil(len(names) / 3)
    figure = Figure((12, 3.2 * row_count), layout="constrained")
    for panel_index, name in enumerate(names, 1):
        axes = figure.add_subplot(row_count, min(len(names), 3), panel_index)
        for colour_index, method in enumerate(methods):
            curves = scores.get_curves(setting, name, method)
            if len(curves):
                _plot_mean_and_error(axes, curves, method, colour_index)
        axes.set(title=name, xlabel="iteration", ylabel=UNITS[setting])
        if setting == "active":  # The loss of an overconfident model is unbounded.
            axes.set_yscale("symlog", linthresh=2)
        axes.legend(fontsize=7, ncols=2)
    return figure


def _plot_mean_and_error(axes: Any, runs: np.ndarray, label: str, colour_index: int) -> None:
    """Plot the mean of `(runs, iterations)` values, with a band of one standard error."""
    mean, error = runs.mean(0), runs.std(0, ddof=1) / np.sqrt(len(runs))
    axes.plot(mean, label=label, color=f"C{colour_index}")
    axes.fill_between(
        range(len(mean)), mean - error, mean + error, color=f"C{colour_index}", alpha=0.15
    )
