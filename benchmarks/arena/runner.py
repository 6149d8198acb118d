"""Execute runs, and store them in a JSON Lines file."""

from __future__ import annotations

import json
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.arena.score import measure_boundary_shares
from benchmarks.arena.searchers import make_scheduler, make_searcher
from benchmarks.arena.simulate import simulate_search
from benchmarks.arena.tasks import load_task
from benchmarks.arena.tracks import SCALES, TRACKS


class Run(NamedTuple):
    track: str
    task: str
    searcher: str  # a searcher, or `searcher+scheduler` to override the track's scheduler
    seed: int


def read_runs(path: Path) -> dict[Run, dict[str, Any]]:
    records = map(json.loads, path.read_text().splitlines())
    return {Run(*(record[key] for key in Run._fields)): record for record in records}


def record_run(run: Run, data_directory: Path, device: str, output_path: Path) -> None:
    """Execute a run and append its record to `output_path`, which processes may share."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    track, scale = TRACKS[run.track], SCALES[run.task]
    task = load_task(data_directory, run.task, device)
    if track.plateau_length:
        task = task.add_initial_plateau(track.plateau_length, scale["typical"])
    if track.noise:
        task = task.add_noise(track.noise * (scale["typical"][0] - scale["best"][0]), run.seed)
    searcher_name, _, scheduler_name = run.searcher.partition("+")
    np.random.seed(run.seed)  # ASHA samples its brackets from the global generator.
    scheduler = make_scheduler(scheduler_name or track.scheduler, task)
    searcher = make_searcher(
        searcher_name, task.space, task.modes, run.seed, cost=track.cost, scope=track.scope
    )
    log = simulate_search(searcher, scheduler, task, track, run.seed)
    record = run._asdict() | measure_boundary_shares(task.space, log.configs)
    record |= {
        "cpu": log.cpu_s / len(log.configs),
        "trials": len(log.configs),
        "starts": log.start_count,
        "fallbacks": getattr(searcher, "fallback_count", 0),
        "rows": log.rows,
    }
    with output_path.open("ab", buffering=0) as file:  # One write call, so lines do not interleave.
        file.write(f"{json.dumps(record)}\n".encode())
