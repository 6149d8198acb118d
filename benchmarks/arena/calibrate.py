"""Add the best known loss and the typical loss of each new task to scales.json."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import moocore
import numpy as np

from benchmarks.arena.task import Task
from benchmarks.arena.tasks import load_task, make_test_problem
from benchmarks.arena.tracks import SCALES, SCALES_PATH, TRACKS

RANDOM_SAMPLE_COUNT = 5000
# Size of the evolutionary search that estimates the best losses.
GENERATION_COUNT, POPULATION_SIZE, OFFSPRING_COUNT = 100, 100, 200


def calibrate_task(task: Task) -> dict[str, Any]:
    """Return the best losses that an evolutionary search finds, and the losses of regret 1.

    Regret is 1 at the median loss of random search or, for several objectives, 10% beyond the
    nadir point of the Pareto front.
    """
    rng = np.random.default_rng(0)
    samples = {
        key: domain.sample(size=RANDOM_SAMPLE_COUNT, random_state=rng)
        for key, domain in task.space.items()
    }
    random_configs = [
        {key: values[i] for key, values in samples.items()} for i in range(RANDOM_SAMPLE_COUNT)
    ]
    population = [(task.get_losses(task.evaluate(config)), config) for config in random_configs]
    all_losses = [losses for losses, _ in population]
    for _ in range(GENERATION_COUNT):
        ranks = moocore.pareto_rank([losses for losses, _ in population])
        order = np.argsort(ranks + rng.random(len(population)))  # Break ties at random.
        population = [population[i] for i in order[:POPULATION_SIZE]]
        for parent_index in rng.integers(POPULATION_SIZE, size=OFFSPRING_COUNT):
            parent = population[parent_index][1]
            if rng.random() < 0.5:
                donor = population[rng.integers(POPULATION_SIZE)][1]
            else:
                donor = rng.choice(random_configs)
            child = parent | {key: donor[key] for key in donor if rng.random() < 0.2}
            if child != parent:
                all_losses.append(task.get_losses(task.evaluate(child)))
                population.append((all_losses[-1], child))
    best = np.min(all_losses, 0)
    if len(best) == 1:
        median_loss = float(np.median(all_losses[:RANDOM_SAMPLE_COUNT]))
        return {"best": best.tolist(), "typical": [median_loss]}
    front = moocore.filter_dominated(np.array(all_losses))
    extent = 1.1 * (front.max(0) - best)
    volume = moocore.hypervolume((front - best) / extent, ref=1)
    return {"best": best.tolist(), "typical": (best + extent).tolist(), "volume": volume}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    data_directory = parser.parse_args().data
    scales = dict(SCALES)
    for name in {task for track in TRACKS.values() for task in track.tasks} - scales.keys():
        family, instance, *_ = name.split(":")
        scale = scales[name] = calibrate_task(load_task(data_directory, name))
        if "volume" in scale:
            scale["floor"] = 1e-3
            continue
        if family == "botorch":
            scale["best"] = [make_test_problem(instance).optimal_value]
        scale["floor"] = {"botorch": 1e-5, "fcnet": 1e-3}.get(family, 1e-2)
    lines = (f" {json.dumps(name)}: {json.dumps(scales[name])}" for name in sorted(scales))
    SCALES_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
