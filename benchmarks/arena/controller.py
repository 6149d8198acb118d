"""Stand-ins for Tune's controller and trials, which call the hooks in the order that Tune does."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import TrialScheduler
from ray.tune.search import Searcher
from ray.tune.trainable import FunctionTrainable

from benchmarks.arena.task import Config

MAX_POLL_COUNT = 8  # steps without a trial to start, after which the simulated clock advances


@dataclass(eq=False)
class SimulatedTrial:
    """The members of Tune's `Trial` that schedulers use, for a function trainable."""

    trial_id: str
    config: Config
    status: str = Trial.PENDING
    last_result: dict[str, Any] = field(default_factory=dict)
    is_saving: bool = False

    @property
    def checkpoint(self) -> str | None:
        return f"checkpoint-{self.trial_id}" if self.has_checkpoint() else None

    def has_checkpoint(self) -> bool:
        return bool(self.last_result.get("should_checkpoint"))

    def get_trainable_cls(self) -> type:
        return FunctionTrainable

    def is_finished(self) -> bool:
        return self.status == Trial.TERMINATED

    def set_status(self, status: str) -> None:
        self.status = status


class SimulatedController:
    """The `tune_controller` of a run with `max_concurrent_trials=worker_count`."""

    def __init__(self, searcher: Searcher, scheduler: TrialScheduler, worker_count: int) -> None:
        self.search_alg = SimpleNamespace(
            searcher=searcher, is_finished=lambda: self._is_search_finished
        )
        self.scheduler_alg: Any = scheduler
        self._searcher = searcher
        self._is_search_finished = False
        self._trials: list[SimulatedTrial] = []
        self._pending_trials: list[SimulatedTrial] = []
        self._fully_trained_ids: set[str] = set()
        searcher.set_max_concurrency(worker_count)
        scheduler.set_search_properties(None, None)

    def get_trials(self) -> list[SimulatedTrial]:
        return self._trials

    def get_live_trials(self) -> set[SimulatedTrial]:
        return {trial for trial in self._trials if not trial.is_finished()}

    def stop_trial(self, trial: SimulatedTrial) -> None:
        if trial.status != Trial.PAUSED:
            raise ValueError(f"Only a paused trial can be stopped; got status={trial.status!r}.")
        self.scheduler_alg.on_trial_remove(self, trial)
        self._searcher.on_trial_complete(trial.trial_id)
        trial.status = Trial.TERMINATED

    def start_next_trial(self) -> SimulatedTrial | None:
        """Start a new trial or resume a paused one; return None to leave a worker idle."""
        for _ in range(MAX_POLL_COUNT):
            if not self._pending_trials:
                self._request_new_trial()
                self._request_paused_trial()
        if not self._pending_trials:
            return None
        trial = self._pending_trials.pop(0)
        trial.status = Trial.RUNNING
        return trial

    def process_result(self, trial: SimulatedTrial, result: dict[str, Any], is_last: bool) -> None:
        """Pass a report to the hooks and update `trial.status`."""
        decision = self.scheduler_alg.on_trial_result(self, trial, result)
        if decision != TrialScheduler.STOP:
            self._searcher.on_trial_result(trial.trial_id, result)
        if is_last:
            self._fully_trained_ids.add(trial.trial_id)
        if decision == TrialScheduler.PAUSE:
            trial.status = Trial.PAUSED
        elif is_last or decision == TrialScheduler.STOP:
            self._complete_trial(trial, result)
        trial.last_result = result  # Tune also sets it only after the hooks.

    def _request_new_trial(self) -> None:
        if self._is_search_finished:
            return
        trial_id = f"{len(self._trials):05d}"
        suggestion = self._searcher.suggest(trial_id)
        self._is_search_finished = suggestion == Searcher.FINISHED
        if isinstance(suggestion, dict):
            trial = SimulatedTrial(trial_id, suggestion)
            self._trials.append(trial)
            self._pending_trials.append(trial)
            self.scheduler_alg.on_trial_add(self, trial)

    def _request_paused_trial(self) -> None:
        trial = self.scheduler_alg.choose_trial_to_run(self)
        if trial is None or trial.status != Trial.PAUSED:
            return
        if trial.trial_id in self._fully_trained_ids and trial.has_checkpoint():
            self._complete_trial(trial, trial.last_result)  # Its function returns immediately.
        else:
            trial.status = Trial.PENDING
            self._pending_trials.append(trial)

    def _complete_trial(self, trial: SimulatedTrial, result: dict[str, Any]) -> None:
        self.scheduler_alg.on_trial_complete(self, trial, result)
        self._searcher.on_trial_complete(trial.trial_id, result)
        trial.status = Trial.TERMINATED
