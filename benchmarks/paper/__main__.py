"""Reproduce the paper: execute the missing runs as Ray tasks, then write figures and tables."""

from __future__ import annotations

import argparse
import itertools
import json
import os
from pathlib import Path

import ray
from tqdm import tqdm

from benchmarks.paper.figures import save_figures
from benchmarks.paper.plan import Run, list_runs
from benchmarks.paper.runner import execute_run
from benchmarks.paper.scores import Record, Scores
from benchmarks.paper.tables import format_tables

_SINGLE_THREAD_ENV = {
    "OMP_NUM_THREADS": "1",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1",
}


def read_records(log_path: Path) -> dict[Run, Record]:
    # A killed process can leave a truncated line.
    lines = [line for line in log_path.read_text().splitlines() if line.endswith("]}")]
    return {Run(*map(record.get, Run._fields)): record for record in map(json.loads, lines)}


def execute_runs(runs: list[Run], data_directory: Path, log_path: Path, worker_count: int) -> None:
    runtime_env = {"env_vars": _SINGLE_THREAD_ENV}
    ray.init("local", num_cpus=worker_count, include_dashboard=False, runtime_env=runtime_env)
    task = ray.remote(execute_run)
    queue = iter(runs)
    pending_refs = []
    for _ in tqdm(runs, unit="run"):
        for run in itertools.islice(queue, worker_count - len(pending_refs)):
            pending_refs.append(task.remote(run, data_directory))
        [ready_ref], pending_refs = ray.wait(pending_refs)
        with log_path.open("a") as file:
            file.write("\n" + json.dumps(ray.get(ready_ref)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="see docs/benchmarks.md")
    parser.add_argument("--out", type=Path, required=True, help="runs in this directory are reused")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--expensive-seeds", type=int, default=3, help="for MCMC, entropy search")
    parser.add_argument("--methods", nargs="+", help="run only these methods")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    log_path = args.out / "runs.jsonl"
    log_path.touch()
    runs = list_runs(args.seeds, args.expensive_seeds)
    records = read_records(log_path)
    missing_runs = [run for run in runs if run not in records]
    if args.methods:
        missing_runs = [run for run in missing_runs if run.method in args.methods]
    if missing_runs:
        execute_runs(missing_runs, args.data.resolve(), log_path, args.workers)
    records = read_records(log_path)
    if missing_count := sum(run not in records for run in runs):
        print(f"{missing_count} runs of other methods are missing, so no figures were written.")
        return
    scores = Scores((records[run] for run in runs), args.data)
    (args.out / "results.md").write_text(format_tables(scores), "utf-8")
    save_figures(scores, args.out)
    print(f"The tables and plots are in {args.out}.")


if __name__ == "__main__":
    main()
