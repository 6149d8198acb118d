"""Time the public calls in CPU seconds, on small and large inputs; print a Markdown table."""

from __future__ import annotations

import gc
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from ray import tune

from benchmarks.driver import rippled_quadratic
from benchmarks.synthetic_experiment import write_experiment
from kendo_tune import (
    ActiveLearner,
    EnsembleGP,
    KendoAL,
    KendoBO,
    KendoSearch,
    Report,
    best_result,
    hypervolume,
    pareto_front,
)

DIMENSION = 10
NAMES = [f"x{i}" for i in range(DIMENSION)]
SPACE = dict.fromkeys(NAMES, tune.uniform(-1, 1))
_IMPORT_SCRIPT = (
    "import ray.tune, torch, time; start = time.process_time();"
    "from kendo_tune import KendoScheduler, KendoSearch, best_result;"
    "print(f'Importing, after Ray Tune and torch: {time.process_time() - start:.2f} s')"
)


class CallTimer:
    def __init__(self) -> None:
        self.cells: dict[str, list[str]] = defaultdict(list)  # by call: one per input size

    def time_call(self, name: str, size: str, call: Callable[[], Any]) -> Any:
        start = time.process_time()
        value = call()
        self.cells[name].append(f"{size} | {time.process_time() - start:.2f}")
        return value


def make_table(row_count: int) -> pd.DataFrame:
    x = np.random.default_rng(1).uniform(-1, 1, (row_count, DIMENSION))
    return pd.DataFrame(x, columns=NAMES).assign(loss=list(map(rippled_quadratic, x)))


def run_trial(search: KendoSearch, trial_id: str) -> None:
    config = search.suggest(trial_id)
    search.on_trial_complete(trial_id, {"loss": sum(config[name] ** 2 for name in NAMES)})


def time_searcher(timer: CallTimer, row_count: int, directory: Path) -> None:
    def time_call(name: str, call: Callable[[], Any]) -> Any:
        return timer.time_call(name, f"{row_count:,} results", call)

    table, search = make_table(row_count), KendoSearch(SPACE, "loss", "min", seed=0)
    time_call("`add_evaluated_trials` of a table", partial(search.add_evaluated_trials, table))
    time_call("The first `suggest` after it", partial(run_trial, search, "first"))
    time_call("The next `suggest`", partial(run_trial, search, "second"))
    time_call("`kernel_weights`", search.kernel_weights)
    time_call("`search.pareto_front`", search.pareto_front)
    time_call("`save`", partial(search.save, str(directory / "state")))
    time_call("`restore`", partial(KendoSearch().restore, str(directory / "state")))
    time_call("`predict`, with its fit", partial(search.predict, table[NAMES][:10]))

    def add_points(search: KendoSearch) -> None:
        for config in table.to_dict("records"):
            search.add_evaluated_point(config, config.pop("loss"))

    time_call(
        "`add_evaluated_point` for each", partial(add_points, KendoSearch(SPACE, "loss", "min"))
    )


def time_choice(timer: CallTimer, option_count: int) -> None:
    space = SPACE | {"option": tune.choice([f"option {i}" for i in range(option_count)])}
    search = KendoSearch(space, "loss", "min", seed=0)
    for index in range(30):
        run_trial(search, str(index))
    timer.time_call(
        "10 `suggest` with a `choice`, after 30 results",
        f"{option_count:,} options",
        lambda: [run_trial(search, str(index)) for index in range(30, 40)],
    )


def time_experiment(timer: CallTimer, trial_count: int, directory: Path) -> None:
    def train(config: dict[str, float]) -> list[dict[str, float]]:
        loss = rippled_quadratic(np.array(list(config.values())))
        return [{"loss": loss + 1 / step, "size": config["x0"]} for step in (1, 2, 3)]

    configs = make_table(trial_count)[NAMES].to_dict("records")
    path = write_experiment(directory / str(trial_count), configs, train)
    objectives = {"metric": ["loss", "size"], "mode": ["min", "min"]}
    calls = {
        "`best_result`": partial(best_result, path, "loss", "min"),
        "`pareto_front`": partial(pareto_front, path, **objectives),
        "`hypervolume`": partial(hypervolume, path, **objectives),
        "`from_experiment`": partial(
            KendoSearch.from_experiment, path, SPACE, metric="loss", mode="min"
        ),
        "`KendoSearch(related=...)`": partial(KendoSearch, SPACE, "loss", "min", related=[path]),
        "`Report(...).html()`": lambda: Report(path, "loss", "min").html(),
    }
    for name, call in calls.items():
        timer.time_call(name, f"{trial_count:,} trials", call)


def time_learner(timer: CallTimer, label_count: int, pool_size: int) -> None:
    def time_call(name: str, call: Callable[[], Any]) -> Any:
        return timer.time_call(name, f"{label_count:,} labels", call)

    pool = np.random.default_rng(0).uniform(-1, 1, (pool_size, DIMENSION))
    table = make_table(label_count)
    x, y = table[NAMES].to_numpy(), table["loss"].to_numpy()
    build_learner = partial(ActiveLearner, pool=pool, seed=0)
    learner = timer.time_call("`ActiveLearner(pool=...)`", f"{pool_size:,} rows", build_learner)
    learner.tell(x[:-1], y[:-1])
    time_call("Its first `ask`, with the fit", learner.ask)
    learner.tell(x[-1], y[-1])
    time_call("`ask(8)` after one more label", partial(learner.ask, 8))
    time_call("`predict` for 1,000 rows", partial(learner.predict, pool[:1000]))
    time_call("`accuracy`", learner.accuracy)
    model = time_call("`EnsembleGP`", lambda: EnsembleGP(torch.tensor(x), torch.tensor(y)[:, None]))
    bounds, queries = torch.tensor([x.min(0).tolist(), x.max(0).tolist()]), pool[:256, None]
    time_call("`KendoBO` at 256 points", lambda: KendoBO(model, bounds)(torch.tensor(queries)))
    time_call("`KendoAL` at 256 points", lambda: KendoAL(model)(torch.tensor(queries)))


def main() -> None:
    subprocess.run([sys.executable, "-c", _IMPORT_SCRIPT], check=True)
    gc.freeze()  # otherwise a full collection of the imported modules lands in an arbitrary call
    timer = CallTimer()
    with tempfile.TemporaryDirectory() as directory:
        for row_count in (50, 99_990):
            time_searcher(timer, row_count, Path(directory))
        for option_count in (10, 1000):
            time_choice(timer, option_count)
        for trial_count in (50, 5000):
            time_experiment(timer, trial_count, Path(directory))
    time_learner(timer, 50, 1000)
    time_learner(timer, 5000, 1_000_000)
    print("| Call | Small input | Seconds | Large input | Seconds |\n|---|---|---|---|---|")
    for name, cells in timer.cells.items():
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
