"""The tracks of the arena, and the scales that normalise each task's regret."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Track:
    """A set of tasks and the conditions under which they are searched.

    Attributes:
        budget: The length of a search, in mean full trainings.
        scheduler: The scheduler of the tuners that name none.
        cost: `KendoSearch`'s `cost`. If set, the budget counts seconds instead of epochs.
        noise: The standard deviation of the observation noise, in units of regret.
        curves: Whether this is a learning-curve track: trials report every epoch even without a
            scheduler, each start or resume has a cost, and regret is sampled on a finer grid.
        scope: "last" scores only a fully trained trial's last report; "all" scores every report.
        checkpoints: Whether reports have checkpoints. Without them a resumed trial restarts.
    """

    budget: int
    workers: int
    tasks: list[str]
    scheduler: str | None = None
    cost: str | None = None
    noise: float = 0.0
    plateau_length: int = 0
    curves: bool = False
    scope: str = "last"
    checkpoints: bool = True


SCALES_PATH = Path(__file__).with_name("scales.json")
SCALES = json.loads(SCALES_PATH.read_text())  # task name -> the losses that normalise its regret
TRACKS = {
    name: Track(**fields)
    for name, fields in json.loads(Path(__file__).with_name("tracks.json").read_text()).items()
}
