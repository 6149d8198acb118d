"""Compare the cost of a search with `fidelity` with that of a search at full scale alone.

Cost is in mean full-scale trainings of random configs. The speed-up is the ratio of the costs at
which the two mean curves of log regret reach the worse of their final values.
"""

from __future__ import annotations

import argparse
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ray import tune

from benchmarks.arena.score import bootstrap_speedup, compute_regret_curve
from benchmarks.arena.task import Config
from benchmarks.arena.tasks import make_test_problem
from benchmarks.arena.yahpo import load_surrogate
from kendo_tune import KendoSearch

GRID_SIZE, REGRET_FLOOR = 300, 0.003  # the floor is a share of a random config's regret
XGBOOST_INSTANCES = ("12", "1590", "41143", "1461")


class ScaledTask(NamedTuple):
    space: Config  # without the fidelity
    domain: Any  # of the parameter "scale"
    full_scale: float
    evaluate: Callable[[Config], tuple[float, float]]  # the loss and the cost
    sample_count: int = 300  # random configs that define the unit of cost and of regret
    optimum: float | None = None  # by default, the best loss that any run finds


def make_moving_task() -> ScaledTask:
    """A loss like a network's, whose best learning rate and weight decay move with the width."""
    rng = np.random.default_rng(0)
    space = {"lr": tune.loguniform(1e-5, 1), "decay": tune.loguniform(1e-4, 1)}
    space |= {f"x{i}": tune.uniform(0, 1) for i in range(4)}

    def evaluate(config: Config) -> tuple[float, float]:
        doublings = np.log2(config["scale"] / 512)
        lr = np.log10(config["lr"]) + 3.3 + 0.3 * doublings
        decay = np.log10(config["decay"]) + 1.2 - 0.15 * doublings + 0.5 * lr
        x = np.array([config[f"x{i}"] for i in range(4)]) - [0.2, 0.7, 0.85, 0.35]
        penalty = (lr + np.expm1(min(lr, 2)) / 2) ** 2 / 3 + decay**2 / 5 + x**2 @ [3, 2, 1, 0.5]
        loss = 2 ** (-0.2 * doublings) + np.log1p(penalty) + 0.002 * rng.normal()
        return float(loss), (config["scale"] / 512) ** 1.5

    return ScaledTask(space, tune.choice([32, 64, 128, 256, 512]), 512, evaluate, optimum=1.0)


def make_hartmann_task(proxy: str) -> ScaledTask:
    """Hartmann 6 at full scale. Below it, the inputs are `shifted`, `mirrored` or `permuted`."""
    problem = make_test_problem("Hartmann/6")
    a, p, alpha = problem.A.numpy(), 1e-4 * problem.P.numpy(), problem.ALPHA.numpy()

    def evaluate(config: Config) -> tuple[float, float]:
        x, gap = np.array([config[f"x{i}"] for i in range(6)]), -np.log2(config["scale"]) / 4
        if proxy == "shifted":
            x = x + gap * np.array([-0.2, 0, 0.15, 0, 0, 0.1])
        elif gap:
            x = 1 - x if proxy == "mirrored" else np.roll(x, 2)
        return float(gap / 2 - alpha @ np.exp(-(a * (x - p) ** 2).sum(1))), config["scale"]

    space = {f"x{i}": tune.uniform(0, 1) for i in range(6)}
    return ScaledTask(space, tune.loguniform(1 / 16, 1), 1.0, evaluate, optimum=-3.32237)


def make_misleading_task() -> ScaledTask:
    """The task `moving`, except that every proxy prefers the opposite end of each range."""
    task = make_moving_task()

    def evaluate(config: Config) -> tuple[float, float]:
        if config["scale"] == task.full_scale:
            return task.evaluate(config)
        mirrored = {"lr": 1e-5 / config["lr"], "decay": 1e-4 / config["decay"]}
        return task.evaluate(config | mirrored | {f"x{i}": 1 - config[f"x{i}"] for i in range(4)})

    return task._replace(evaluate=evaluate)


def make_xgboost_task(data_directory: Path, instance: str, cost: str) -> ScaledTask:
    """The cost is the surrogate's training `time`, or the `share` of the data."""
    surrogate = load_surrogate(data_directory, "rbv2_xgboost", instance)

    def evaluate(config: Config) -> tuple[float, float]:
        result = surrogate(config | {"trainsize": config["scale"]})
        seconds = max(result["timetrain"], 1e-3)
        return result["logloss"], seconds if cost == "time" else config["scale"]

    return ScaledTask(surrogate.space, tune.uniform(0.03, 1), 1.0, evaluate)


def make_transformer_task(device: str, full_width: int) -> ScaledTask:
    """The cost is the number of multiplications per token, which is the same on any device."""
    from examples import transformer

    tokens = transformer.load_tokens().to(device)

    def evaluate(config: Config) -> tuple[float, float]:
        trainer, width = (
            transformer.Trainer(config | {"width": config["scale"]}, tokens),
            config["scale"],
        )
        loss = [trainer.train_epoch() for _ in range(transformer.EPOCHS)][-1]
        per_layer = 8 * width + 2 * transformer.CONTEXT_LENGTH
        return loss, width * (transformer.LAYER_COUNT * per_layer + transformer.VOCABULARY_SIZE)

    widths = tune.choice([full_width // 4, full_width // 2, full_width])
    return ScaledTask(transformer.SPACE, widths, full_width, evaluate, sample_count=3)


def load_tasks(name: str, args: argparse.Namespace) -> list[ScaledTask]:
    family, _, variant = name.partition("-")
    if family == "xgboost":
        return [make_xgboost_task(args.data, instance, variant) for instance in args.instances]
    if family == "transformer":
        return [make_transformer_task(args.device, args.width)]
    if family == "hartmann":
        return [make_hartmann_task(variant)]
    return [{"moving": make_moving_task, "misleading": make_misleading_task}[family]()]


def run_search(task: ScaledTask, seed: int, max_cost: float, *, use_fidelity: bool) -> np.ndarray:
    """Return the cumulative cost and the loss of each full-scale trial that did not diverge."""
    space = task.space | {"scale": task.domain if use_fidelity else task.full_scale}
    search = KendoSearch(
        space, "loss", "min", seed=seed, fidelity="scale" if use_fidelity else None
    )
    rows, total_cost = [], 0.0
    while total_cost < max_cost:
        trial_id = str(len(search.study.history))
        config = search.suggest(trial_id)
        loss, cost = task.evaluate(config)
        search.on_trial_complete(trial_id, {"loss": loss, "time_total_s": cost})
        total_cost += cost
        if config["scale"] == task.full_scale and np.isfinite(loss):
            rows.append((total_cost, loss))
    assert not search.fallback_count
    return np.reshape(rows, (-1, 2))


def compute_curves(task: ScaledTask, args: argparse.Namespace) -> list[np.ndarray]:
    """Return the `(seeds, GRID_SIZE)` regret curves with `fidelity`, and without."""
    rng, full = np.random.default_rng(0), {"scale": task.full_scale}
    configs = [
        {key: domain.sample(random_state=rng) for key, domain in task.space.items()} | full
        for _ in range(task.sample_count)
    ]
    losses, costs = np.array([task.evaluate(config) for config in configs]).T
    runs = [
        [run_search(task, seed, budget * costs.mean(), use_fidelity=flag) for seed in args.seeds]
        for flag, budget in ((True, args.fidelity_budget or args.budget), (False, args.budget))
    ]
    best = min(rows[:, 1].min() for group in runs for rows in group)
    best = best if task.optimum is None else task.optimum
    scale = {"best": [best], "typical": [np.nanmedian(losses)], "floor": REGRET_FLOOR}
    return [
        np.array(
            [
                compute_regret_curve(rows / [costs.mean(), 1], scale, args.budget, GRID_SIZE)
                for rows in group
            ]
        )
        for group in runs
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tasks",
        nargs="+",
        help="moving, misleading, hartmann-{shifted,mirrored,permuted}, xgboost-{time,share} or "
        "transformer",
    )
    parser.add_argument("--data", type=Path, help="the arena's data directory, for xgboost")
    parser.add_argument("--instances", nargs="+", default=XGBOOST_INSTANCES)
    parser.add_argument("--device", default="cpu", help="of the transformer")
    parser.add_argument("--width", type=int, default=64, help="of the full-scale transformer")
    parser.add_argument("--budget", type=int, default=40, help="in full-scale trainings")
    parser.add_argument("--fidelity-budget", type=int, help="a smaller one, to save time")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(20))
    args = parser.parse_args()
    logging.getLogger("kendo_tune").setLevel(logging.ERROR)
    for name in args.tasks:
        start_time = time.process_time()
        curves = [compute_curves(task, args) for task in load_tasks(name, args)]
        proxy, full = ({str(i): pair[k] for i, pair in enumerate(curves)} for k in (0, 1))
        speedup, low, high = bootstrap_speedup(proxy, full)
        indices = [GRID_SIZE // divisor - 1 for divisor in (8, 4, 2, 1)]
        regrets = 10 ** np.mean(curves, (0, 2))[:, indices]
        print(
            f"{name}: {speedup:.2f}x ({low:.2f}-{high:.2f}). Regret at 1/8, 1/4, 1/2 and all of "
            f"the budget: {regrets[0].round(3)} against {regrets[1].round(3)}. "
            f"{time.process_time() - start_time:.0f} CPU-seconds.",
            flush=True,
        )


if __name__ == "__main__":
    main()
