"""Format the results of the paper's experiments as Markdown tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.stats import ranksums

from benchmarks.paper import plan
from benchmarks.paper.problems import SETTINGS
from benchmarks.paper.scores import UNITS, Scores, get_ranking_groups

_PHASES = ("fit", "optima")


def format_tables(scores: Scores) -> str:
    sections = [
        *_tabulate_ranks(scores),
        *_tabulate_final_scores(scores),
        *_tabulate_label_efficiency(scores),
        *_tabulate_times(scores),
        *_tabulate_weights(scores),
    ]
    return "\n\n".join(sections) + "\n"


def _format_table(title: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return f"## {title}\n\n" + "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _format_mean(values: np.ndarray) -> str:
    """Format the mean and its standard error."""
    return f"{values.mean():.2f} ± {values.std(ddof=1) / np.sqrt(len(values)):.2f}"


def _tabulate_ranks(scores: Scores) -> Iterator[str]:
    rows = []
    for setting in SETTINGS:
        for group, (names, methods) in get_ranking_groups(setting).items():
            ranks = scores.compute_ranks(setting, names, methods)[:, :, -1]
            order = np.argsort(ranks.mean(0))
            rows.append(
                [
                    setting,
                    group,
                    len(ranks),
                    ", ".join(f"{methods[m]} {_format_mean(ranks[:, m])}" for m in order),
                ]
            )
    yield _format_table("Final average ranks", ["Setting", "Problems", "Runs", "Ranks"], rows)


def _tabulate_final_scores(scores: Scores) -> Iterator[str]:
    for setting, names in SETTINGS.items():
        methods = plan.CHEAP_METHODS[setting] + plan.EXPENSIVE_METHODS[setting]
        curves = {(n, m): scores.get_curves(setting, n, m) for n in names for m in methods}
        rows = [
            [n, *(_format_mean(curves[n, m][:, -1]) if len(curves[n, m]) else "" for m in methods)]
            for n in names
        ]
        yield _format_table(f"{setting}: final {UNITS[setting]}", ["Problem", *methods], rows)

        rows = []
        for method in ["paper", *plan.ABLATIONS[setting]]:
            rows.append([method])
            for name in plan.ABLATION_PROBLEMS[setting]:
                ablated, paper = (
                    scores.get_curves(setting, name, m)[:, -1] for m in (method, "paper")
                )
                rows[-1].append(
                    f"{_format_mean(ablated)} (p = {ranksums(ablated, paper).pvalue:.2f})"
                )
        yield _format_table(
            f"{setting}: ablations, tested against paper",
            ["Variant", *plan.ABLATION_PROBLEMS[setting]],
            rows,
        )


def _tabulate_label_efficiency(scores: Scores) -> Iterator[str]:
    budget_fractions, means, rows = np.linspace(0.25, 1, 76), {}, []
    for method in [*plan.CHEAP_METHODS["active"], "default, random labels"]:
        curves, coverage = [], []
        for name in SETTINGS["active"]:
            runs = scores.runs["active", name][method].values()
            label_count = len(next(iter(runs))["values"])
            curve = scores.get_curves("active", name, method).mean(0)
            curves.append(
                np.interp(
                    budget_fractions * label_count, label_count - np.arange(len(curve))[::-1], curve
                )
            )
            coverage.append(np.mean([run["steps"][-1]["coverage"] for run in runs]))
        means[method] = np.mean(curves, 0)
        sufficient_fractions = budget_fractions[means["default"] <= means[method][-1]]
        rows.append(
            [
                method,
                f"{np.interp(0.5, budget_fractions, means[method]):.2f}",
                f"{means[method][-1]:.2f}",
                f"{sufficient_fractions[0]:.0%}" if len(sufficient_fractions) else "more",
                f"{np.mean(coverage):.1%} ({min(coverage):.1%} to {max(coverage):.1%})",
            ]
        )
    header = [
        "Method",
        "Half the labels",
        "All labels",
        "Labels the default needs to match",
        "Coverage",
    ]
    yield _format_table("active: mean negative log density over the problems", header, rows)


def _tabulate_times(scores: Scores) -> Iterator[str]:
    rows = []
    for setting, (name, baseline) in plan.TIMING_COMPARISONS.items():
        seconds = {}
        for method in (baseline, *plan.PRESETS):
            steps = scores.timing_runs[setting, method]["steps"][1 : plan.TIMING_ITERATIONS]
            seconds[method] = np.mean([step["seconds"] for step in steps])
        rows += [[name, m, f"{s:.3f}", f"{seconds[baseline] / s:.0f}"] for m, s in seconds.items()]
    yield _format_table(
        "CPU time per iteration", ["Problem", "Method", "Seconds", "Speed-up"], rows
    )

    rows = []
    for setting, names in SETTINGS.items():
        for method in plan.PRESETS:
            runs = [run for name in names for run in scores.runs[setting, name][method].values()]
            steps = [step for run in runs for step in run["steps"][: run["iterations"]]]
            phase_ms = [
                1e3 * np.mean([step["phases"].get(phase, 0) for step in steps]) for phase in _PHASES
            ]
            other_ms = 1e3 * np.mean([step["seconds"] for step in steps]) - sum(phase_ms)
            rows.append([setting, method, *(f"{ms:.2f}" for ms in (*phase_ms, other_ms))])
    yield _format_table(
        "CPU ms per phase", ["Setting", "Preset", *_PHASES, "acquisition and other"], rows
    )

    rows = [
        [method, name, np.mean([run["steps"][-1]["failures"] for run in runs.values()]).round(1)]
        for (_, name), methods in scores.runs.items()
        for method, runs in methods.items()
        if any(run["steps"][-1].get("failures") for run in runs.values())
    ]
    title = "Iterations in which optimize_acqf raised, and the best of 2,048 points was taken"
    yield _format_table(title, ["Method", "Problem", "Per run"], rows)


def get_weight_history(scores: Scores, setting: str, name: str, method: str) -> np.ndarray:
    """Return `(seeds, iterations, M)` weights, of the last objective."""
    runs = scores.runs[setting, name][method].values()
    return np.array(
        [[step["weights"][-1] for step in run["steps"][: run["iterations"]]] for run in runs]
    )


def _tabulate_weights(scores: Scores) -> Iterator[str]:
    rows = []
    for setting, names in plan.ABLATION_PROBLEMS.items():
        presets = ["paper"] if setting == "active" else plan.PRESETS
        for name in names:
            for method in presets:
                weights = get_weight_history(scores, setting, name, method)
                largest = [f"{weights[:, i].max(1).mean():.2f}" for i in (9, 19, -1)]
                rows.append(
                    [
                        setting,
                        name,
                        method,
                        *largest,
                        np.bincount(weights[:, -1].argmax(1), minlength=3),
                    ]
                )
    header = [
        "Setting",
        "Problem",
        "Preset",
        "At 10",
        "At 20",
        "At the end",
        "Largest: RBF, 3/2, 5/2",
    ]
    yield _format_table("The largest weight, by iteration", header, rows)
