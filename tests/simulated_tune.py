"""A stand-in for Tune's controller, which runs `KendoScheduler` on a simulated clock."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from ray import tune
from ray.tune.search import ConcurrencyLimiter
from ray.tune.trainable import FunctionTrainable

from kendo_tune.models.best_trial import estimate_best_trial
from kendo_tune.ray_adapter.internals import TuneContext
from kendo_tune.trials.end_reason import EndReason
from tests.trainables import evaluate_quadratic

EPOCHS = 12
SAVE_SECONDS = 0.01
MAX_IDLE_STEPS = 10  # consecutive steps without a running trial that count as a hang


def report_loss(config, epoch):
    return {"loss": evaluate_quadratic(config) + 1 / epoch}


def report_loss_and_epoch(config, epoch):
    return report_loss(config, epoch) | {"epoch": epoch}


@dataclass
class Training:
    """A trainable. An epoch takes one second, and `report` may raise RuntimeError."""

    report: Callable = report_loss_and_epoch
    epochs: float = EPOCHS  # unless the config has "epochs"
    checkpoint_interval: float = 1  # of a function trainable
    loads_checkpoint: bool = True
    trainable_class: type = FunctionTrainable
    start_seconds: float = 0.0


@dataclass(eq=False)
class SimulatedTrial:
    trial_id: str
    config: dict
    trainable_class: type
    stopping_criterion: dict
    status: str = "PENDING"
    last_result: dict = field(default_factory=dict)
    checkpoint: tuple | None = None  # (training_iteration, epoch)
    position: tuple = (0, 0)  # the same, while running
    epochs: list = field(default_factory=list)  # of every report
    pause_epochs: list = field(default_factory=list)
    start_count: int = 0
    failure_count: int = 0

    def has_checkpoint(self):
        return self.checkpoint is not None

    def get_trainable_cls(self):
        return self.trainable_class

    def is_finished(self):
        return self.status in ("TERMINATED", "ERROR")

    def set_status(self, status):
        self.status = status

    def invalidate_json_state(self):
        pass


@dataclass
class SimulatedTune:
    """Calls the hooks in Tune's order. Each step asks for trials, then handles one event."""

    search: tune.search.Searcher
    scheduler: tune.schedulers.TrialScheduler
    training: Training = field(default_factory=Training)
    num_samples: float = 14
    worker_count: int = 2
    max_concurrent_trials: int | None = None
    time_budget_s: float = math.inf
    stop: dict = field(default_factory=dict)
    max_failures: int = 0
    trials: list = field(default_factory=list)  # those of a restored run
    now: float = 0.0

    def __post_init__(self):
        limit = self.max_concurrent_trials
        self.searcher = ConcurrencyLimiter(self.search, limit) if limit else self.search
        self.search_alg = SimpleNamespace(
            searcher=self.searcher,
            total_samples=self.num_samples,
            is_finished=lambda: self.is_exhausted or len(self.trials) >= self.num_samples,
        )
        self.is_exhausted = False
        self.peak_concurrency = 0
        self.pending = []
        self.events = {}  # by running trial: (time, handler)
        self.scheduler.set_search_properties(None, None)
        for trial in self.trials:
            if not trial.is_finished():
                trial.status = "PENDING"
            self._add_trial(trial)

    @property
    def history(self):
        return self.search.study.history

    @property
    def pause_count(self):
        return sum(len(trial.pause_epochs) for trial in self.trials)

    @property
    def epoch_count(self):
        return sum(len(trial.epochs) for trial in self.trials)

    def list_trials(self, status):
        return [trial for trial in self.trials if trial.status == status]

    def select_trials(self, mask):
        """Return the trials whose rows are in a mask over the history."""
        return [t for t in self.trials if mask[self.history.row_by_trial_id[t.trial_id]]]

    def get_end_reason(self, trial):
        return EndReason(self.history["end_reason"][self.history.row_by_trial_id[trial.trial_id]])

    def get_best_trial(self):
        """Return the trial that `best_result` selects."""
        row = estimate_best_trial(self.history, np.flatnonzero(self.history.valid_mask)).row
        return self.select_trials(np.arange(len(self.history)) == row)[0]

    def restore(self, search, scheduler):
        """Return a controller with a copy of the trials, as after `Tuner.restore`."""
        return replace(self, search=search, scheduler=scheduler, trials=copy.deepcopy(self.trials))

    def run(self, until=lambda: False):
        with (
            patch("kendo_tune.ray_adapter.pausing.monotonic", lambda: self.now),
            patch.object(
                TuneContext, "get_remaining_seconds", lambda _: self.time_budget_s - self.now
            ),
        ):
            idle_step_count = 0
            while not (until() or self._is_finished()):
                self._start_trials()
                idle_step_count = 0 if self.events else idle_step_count + 1
                assert idle_step_count < MAX_IDLE_STEPS, "the run hangs"
                self._process_event()
        assert self.search.fallback_count == 0
        return self

    def stop_trial(self, trial):
        assert trial.status == "PAUSED"
        self.scheduler.on_trial_remove(self, trial)
        self.searcher.on_trial_complete(trial.trial_id)
        trial.status = "TERMINATED"

    def fail_trial(self, trial):
        self.events.pop(trial, None)
        trial.failure_count += 1
        if trial.failure_count > self.max_failures:
            self.scheduler.on_trial_error(self, trial)
            self.searcher.on_trial_complete(trial.trial_id, error=True)
            trial.status = "ERROR"
            return
        trial.status = "ERROR"
        self.scheduler.on_trial_error(self, trial)
        trial.status = "PENDING"
        self._add_trial(trial)
        assert trial.status == "PENDING", "Tune has already filed a retried trial as pending"

    def _is_finished(self):
        return self.search_alg.is_finished() and all(t.is_finished() for t in self.trials)

    def _add_trial(self, trial):
        self.scheduler.on_trial_add(self, trial)
        if trial.status == "PENDING":
            self.pending.append(trial)

    def _start_trials(self):
        for _ in range(self.worker_count + 1):  # Tune's steps are much shorter than an epoch
            self._request_trials()
            while self.pending and len(self.events) < self.worker_count:
                self._start_trial(self.pending.pop(0))
        self.peak_concurrency = max(self.peak_concurrency, len(self.events))

    def _request_trials(self):
        queue_size = self.max_concurrent_trials or 1
        while len(self.pending) < queue_size and not self.search_alg.is_finished():
            trial_id = f"trial-{len(self.trials)}"
            config = self.searcher.suggest(trial_id)
            self.is_exhausted = config == self.search.FINISHED
            if not isinstance(config, dict):
                break
            trial = SimulatedTrial(trial_id, config, self.training.trainable_class, self.stop)
            self.trials.append(trial)
            self._add_trial(trial)
        trial = self.scheduler.choose_trial_to_run(self)
        if trial is not None and trial.status != "PENDING":
            assert trial.status == "PAUSED"
            trial.status = "PENDING"
            self.pending.append(trial)

    def _start_trial(self, trial):
        iteration, epoch = trial.checkpoint or (0, 0)
        trial.position = iteration, epoch if self.training.loads_checkpoint else 0
        trial.status, trial.start_count = "RUNNING", trial.start_count + 1
        self._schedule_epoch(trial, self.training.start_seconds)

    def _schedule_epoch(self, trial, delay=0.0):
        if trial.position[1] >= trial.config.get("epochs", self.training.epochs):
            self.events[trial] = self.now + delay, self._return_from_trainable
        else:
            self.events[trial] = self.now + delay + 1, self._report_epoch

    def _process_event(self):
        if not self.events:
            return
        trial = min(self.events, key=lambda trial: self.events[trial][0])
        self.now, handler = self.events.pop(trial)
        if self.now < self.time_budget_s:
            handler(trial)
            return
        self.search.study.abandon_running_trials()
        self.scheduler.on_experiment_stop()
        self.is_exhausted = True
        for trial in self.trials:
            trial.status = trial.status if trial.is_finished() else "TERMINATED"

    def _report_epoch(self, trial):
        iteration, epoch = trial.position = tuple(value + 1 for value in trial.position)
        try:
            result = self.training.report(trial.config, epoch)
        except RuntimeError:
            self.fail_trial(trial)
            return
        timing = {"time_this_iter_s": 1.0, "time_total_s": float(iteration)}
        result = {"training_iteration": iteration} | timing | result
        if self.training.trainable_class is FunctionTrainable:
            result["should_checkpoint"] = epoch % self.training.checkpoint_interval == 0
        if result.get("should_checkpoint"):
            trial.checkpoint = trial.position
        trial.epochs.append(epoch)
        if any(result[name] >= limit for name, limit in trial.stopping_criterion.items()):
            self.search.study.record_end_reason(trial.trial_id, EndReason.STOP_CRITERION)
            decision = "STOP"
        else:
            decision = self.scheduler.on_trial_result(self, trial, result)
        if decision != "STOP":
            self.searcher.on_trial_result(trial.trial_id, result)
        trial.last_result = result
        if decision == "STOP":
            self._complete_trial(trial)
        elif decision == "PAUSE":
            trial.pause_epochs.append(epoch)
            self.events[trial] = self.now + SAVE_SECONDS, self._pause_trial
        else:
            self._schedule_epoch(trial)

    def _pause_trial(self, trial):
        if self.training.trainable_class is not FunctionTrainable:
            trial.checkpoint = trial.position
        assert trial.checkpoint == trial.position, "the pause loses training"
        trial.status = "PAUSED"

    def _return_from_trainable(self, trial):
        self.search.study.record_end_reason(trial.trial_id, EndReason.COMPLETED)
        self._complete_trial(trial)

    def _complete_trial(self, trial):
        result = trial.last_result | {"done": True}
        self.scheduler.on_trial_complete(self, trial, result)
        self.searcher.on_trial_complete(trial.trial_id, result)
        trial.status = "TERMINATED"
