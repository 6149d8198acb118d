"""The arena's simulated clock, learning-curve tables and scoring."""

import json
import math
import sys

import numpy as np
import pytest
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from benchmarks.arena.__main__ import main
from benchmarks.arena.score import compute_regret_curve, measure_boundary_shares
from benchmarks.arena.simulate import START_COST, simulate_search
from benchmarks.arena.task import Task
from benchmarks.arena.tasks import load_task
from benchmarks.arena.tracks import SCALES, TRACKS, Track


class SingleTrialSearcher(Searcher):
    def suggest(self, trial_id):
        return {} if trial_id == "00000" else Searcher.FINISHED

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.final_result = result


class PauseOnceScheduler(FIFOScheduler):
    has_paused = False

    def on_trial_result(self, tune_controller, trial, result):
        if self.has_paused or result["training_iteration"] < 2:
            return self.CONTINUE
        self.has_paused = True
        return self.PAUSE

    def choose_trial_to_run(self, tune_controller):
        return next(iter(tune_controller.get_live_trials()), None)


def simulate_single_trial(losses, scheduler=None, workers=1, **track_options):
    def evaluate(config, epoch):
        return {"loss": losses[epoch - 1], "seconds": float(epoch)}

    task = Task.from_function({}, {"loss": "min"}, evaluate, len(losses))
    searcher, track = SingleTrialSearcher(), Track(9, workers, [], curves=True, **track_options)
    return simulate_search(searcher, scheduler, task, track, 0), searcher.final_result


@pytest.mark.parametrize(("checkpoints", "epoch_count"), [(True, 4), (False, 6)])
def test_resume_costs_a_start_and_repeats_epochs_without_checkpoints(checkpoints, epoch_count):
    log, result = simulate_single_trial([4, 3, 2, 1], PauseOnceScheduler(), checkpoints=checkpoints)
    assert log.rows == [pytest.approx([epoch_count / 4 + 2 * START_COST, 1])]
    assert (log.start_count, result["iterations_since_restore"]) == (2, epoch_count - 2)


@pytest.mark.parametrize(
    ("losses", "options", "expected_rows"),
    [
        ([3, 1, 2, 2], {"scope": "all"}, [[0.25, 3], [0.5, 1]]),
        ([3, 1, 2, 2], {"scope": "last"}, [[1, 2]]),
        ([3, 1, 2, 2], {"workers": 3}, [[3, 2]]),  # two idle workers
        ([3, math.nan, 1, 1], {"scope": "all"}, [[0.25, 3]]),
        ([3, math.nan, 1, 1], {"scope": "last"}, []),
    ],
)
def test_rows_follow_scope_divergence_and_idle_time(losses, options, expected_rows):
    log, _ = simulate_single_trial(losses, **options)
    assert log.rows == [pytest.approx([spent + START_COST, loss]) for spent, loss in expected_rows]


def test_regret_curve_is_sampled_on_the_grid():
    scale = {"best": [1], "typical": [3], "floor": 0.01}
    curve = compute_regret_curve([[0.6, 2], [2, 1]], scale, budget=2, grid_size=4)
    assert 10**curve == pytest.approx([1.01, 0.51, 0.51, 0.01])


def test_boundary_shares_count_continuous_parameters_on_their_own_scale():
    space = {"lr": tune.loguniform(1e-10, 1), "x": tune.uniform(0, 1), "n": tune.randint(0, 2)}
    values = [(1e-10, 0.5), (0.5, 0.5), (1e-3, 1.0), (1e-8, 0.5)]
    shares = measure_boundary_shares(space, [{"lr": lr, "x": x, "n": 0} for lr, x in values])
    assert shares == {"on_bound": 0.25, "in_outer_tenths": {"lr": 0.5, "x": 0.25}}


def test_every_task_has_a_scale():
    assert {task for track in TRACKS.values() for task in track.tasks} <= SCALES.keys()


@pytest.fixture
def data_directory(tmp_path):
    """A data directory with a synthetic table of 21 curves, whose final loss is 0.5 + x."""
    x = np.linspace(0, 1, 21)[:, None]
    parameter = {"name": "x", "kind": "float", "low": 0, "high": 1, "log": False}
    (tmp_path / "curves").mkdir()
    np.savez(
        tmp_path / "curves/taskset-gru128.npz",
        header=json.dumps({"parameters": [parameter], "length_parameter": None}),
        unit=x,
        weights=[1.0],
        curves=x + np.array([2, 1, 0.5]),
        lengths=np.full(21, 3),
    )
    return tmp_path


def test_table_replays_the_nearest_unused_row(data_directory):
    task = load_task(data_directory, "curves:taskset-gru128")
    losses = [task.evaluate({"x": 0.0})["loss"] for _ in range(11)]
    assert losses == pytest.approx([*np.linspace(0.5, 0.95, 10), 0.5])


def test_command_records_each_run_once_and_prints_speedups(data_directory, monkeypatch, capsys):
    output_path = data_directory / "runs.jsonl"
    command = "arena single random+asha random --seeds 2 --tasks curves:taskset-gru128"
    paths = ["--data", str(data_directory), "--out", str(output_path)]
    monkeypatch.setattr(sys, "argv", command.split() + paths)
    main()
    output = capsys.readouterr().out
    assert "random+asha against random: " in output
    assert "% of continuous values on a bound" in output
    main()
    assert capsys.readouterr().out == output
    assert len(output_path.read_text().splitlines()) == 4
