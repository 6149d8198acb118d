"""Run tuners on one track and print the first one's speed-up over each of the others."""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.arena.runner import Run, read_runs, record_run
from benchmarks.arena.score import (
    RunRecord,
    bootstrap_speedup,
    collect_curves,
    find_significantly_worse_tasks,
)
from benchmarks.arena.tracks import TRACKS, Track


def print_summary(runs: list[RunRecord], track: Track, budget: int, names: list[str]) -> None:
    curves = collect_curves(runs, track, budget)
    names = [name for name in names if name in curves]
    regrets = pd.DataFrame(
        {name: {task: c[:, -1].mean() for task, c in curves[name].items()} for name in names}
    )
    regrets.loc["mean"] = regrets.mean()
    print(f"Log10 regret after {budget} trainings\n{regrets.round(2).to_string()}\n")
    statistics = {}
    for name in names:
        table = pd.json_normalize([run for run in runs if run["searcher"] == name])
        means = table.mean(numeric_only=True)
        statistics[name] = {
            "runs": len(table),
            "trials per run": means.get("trials"),
            "starts per run": means.get("starts"),
            "CPU ms per trial": 1e3 * means["cpu"],
            "fallbacks per run": means.get("fallbacks"),
            "% of continuous values on a bound": 100 * means.get("on_bound", np.nan),
        }
        if len(track.tasks) == 1:
            for column, share in means.filter(like="in_outer_tenths.").items():
                statistics[name][f"% of {column.partition('.')[2]} in outer tenths"] = 100 * share
    print(pd.DataFrame(statistics, dtype=float).round(1).to_string(), end="\n\n")
    candidate, *baselines = names
    for baseline in baselines:
        speedup, lower, upper = bootstrap_speedup(curves[candidate], curves[baseline])
        worse_tasks = find_significantly_worse_tasks(curves[candidate], curves[baseline])
        suffix = "".join(f"; significantly worse on {task}" for task in worse_tasks)
        print(f"{candidate} against {baseline}: {speedup:.2f}x ({lower:.2f}-{upper:.2f}){suffix}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("track", choices=TRACKS)
    parser.add_argument("searchers", nargs="+", help="each SEARCHER or SEARCHER+SCHEDULER")
    parser.add_argument("--data", type=Path, default="data", help="see docs/benchmarks.md")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--baseline-seeds", type=int, help="seed count of all but the first")
    parser.add_argument("--tasks", nargs="+", help="a subset of the track's tasks")
    parser.add_argument("--budget", type=int, help="score the runs after this many trainings")
    parser.add_argument("--out", type=Path, required=True, help="runs in this file are reused")
    parser.add_argument("--report-only", action="store_true", help="execute no missing run")
    parser.add_argument("--jobs", type=int, default=1, help="the number of parallel processes")
    parser.add_argument("--device", default="cpu", help="where the transformer is trained")
    args = parser.parse_args()
    track = TRACKS[args.track]
    if unknown_tasks := set(args.tasks or ()) - set(track.tasks):
        parser.error(f"--tasks {sorted(unknown_tasks)} are not among {track.tasks}")
    combinations = itertools.product(range(args.seeds), args.tasks or track.tasks, args.searchers)
    runs = [
        Run(args.track, task, name, seed)
        for seed, task, name in combinations
        if name == args.searchers[0] or seed < (args.baseline_seeds or args.seeds)
    ]
    args.out.touch()
    records = read_runs(args.out)
    missing_runs = [] if args.report_only else [run for run in runs if run not in records]
    record = partial(record_run, data_directory=args.data, device=args.device, output_path=args.out)
    if args.jobs == 1:
        for run in missing_runs:
            record(run)
    else:  # A forked process cannot initialise CUDA.
        with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as executor:
            futures = [executor.submit(record, run) for run in missing_runs]
        for future in futures:
            future.result()  # Raise a run's error only after the other runs are recorded.
    records = read_runs(args.out)
    selected_records = [records[run] for run in runs if run in records]
    if not selected_records:
        parser.error(f"{args.out} holds none of the requested runs")
    print_summary(selected_records, track, args.budget or track.budget, args.searchers)


if __name__ == "__main__":
    main()
