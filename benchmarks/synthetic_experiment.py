"""Write an experiment directory in Tune's format, without running trials."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ray.train._internal.storage import StorageContext
from ray.tune import PlacementGroupFactory
from ray.tune.experiment import Trial


def write_experiment(
    directory: Path,
    configs: Iterable[dict[str, Any]],
    train: Callable[..., list[dict[str, Any]]],
    edit_trial: Callable[[Trial], None] | None = None,
) -> Path:
    """Write one trial per config. `train` returns a config's reports or raises RuntimeError.

    `edit_trial` may change each trial before it is saved, for example its status.
    """
    storage, states = StorageContext(str(directory.parent), directory.name), []
    for index, config in enumerate(configs):
        trial = Trial(
            "train",
            config=config,
            trial_id=f"t{index:05d}",
            storage=storage,
            placement_group_factory=PlacementGroupFactory([{"CPU": 1}]),
            stub=True,
        )
        trial.create_placement_group_factory()
        trial.relative_logdir = trial.storage.trial_dir_name = trial.trial_id
        trial_directory = directory / trial.trial_id
        trial_directory.mkdir(exist_ok=True)
        try:
            shared_fields = {"trial_id": trial.trial_id, "config": config, "done": False}
            reports = [
                report | shared_fields | {"training_iteration": step}
                for step, report in enumerate(train(config), 1)
            ]
            (trial_directory / "result.json").write_text(
                "".join(json.dumps(r) + "\n" for r in reports)
            )
            trial.update_last_result(reports[-1] | {"done": True})
            trial.status = Trial.TERMINATED
        except RuntimeError as error:
            (trial_directory / "error.txt").write_text(
                f"Traceback:\n  ...\nRuntimeError: {error}\n"
            )
            trial.status, trial.run_metadata.error_filename = Trial.ERROR, "error.txt"
        if edit_trial:
            edit_trial(trial)
        states.append(trial.get_json_state())
    state = {"trial_data": states, "runner_data": {}, "stats": {}}
    (directory / "experiment_state-2027-01-01_00-00-00.json").write_text(json.dumps(state))
    return directory
