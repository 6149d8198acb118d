"""Plot the mean regret curve of each searcher in a file of runs."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.arena.runner import read_runs
from benchmarks.arena.score import collect_curves
from benchmarks.arena.tracks import TRACKS

_PLOTTED_TRACKS = ["synthetic", "tuning", "parallel", "multi", "asha", "cluster"]
_SEARCHERS = ["kendo", "optuna-gp", "optuna-tpe", "ax", "random"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    all_runs = read_runs(args.runs).values()
    figure = Figure((10, 5.5), layout="constrained")
    lines = {}
    for axes, track in zip(figure.subplots(2, 3).flat, _PLOTTED_TRACKS, strict=True):
        budget = TRACKS[track].budget
        runs = [run for run in all_runs if run["track"] == track]
        curves = collect_curves(runs, TRACKS[track], budget)
        for index, searcher in enumerate(_SEARCHERS):
            if searcher in curves:
                mean = np.mean([curve.mean(0) for curve in curves[searcher].values()], 0)
                [lines[searcher]] = axes.plot(np.arange(budget) + 1, mean, color=f"C{index}")
        axes.set(title=track, xlabel="full trainings", ylabel="log10 regret")
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(args.image, dpi=90)


if __name__ == "__main__":
    main()
