"""Call a scheduler's and a searcher's hooks in the order that Tune does, without Ray."""

from dataclasses import dataclass
from types import SimpleNamespace

from ray.tune.search import ConcurrencyLimiter

from tests.searcher_helpers import suggest_trial


@dataclass(eq=False)
class FakeTrial:
    trial_id: str
    config: dict | None


class SchedulerHarness:
    """Runs one trial at a time."""

    def __init__(self, scheduler, search=None):
        self.scheduler = scheduler
        self.search = search
        self.trial_count = 0
        self.last_trial = None
        limiter = ConcurrencyLimiter(search, 4) if search else None
        self.controller = SimpleNamespace(search_alg=SimpleNamespace(searcher=limiter))

    def run_trial(self, reports):
        """Return the trial's report count. `reports` is a list or a function of the config."""
        self.trial_count += 1
        if self.search:
            trial_id, config = suggest_trial(self.search)
        else:
            trial_id, config = str(self.trial_count), None
        trial = self.last_trial = FakeTrial(trial_id, config)
        self.scheduler.on_trial_add(self.controller, trial)
        for step, report in enumerate(reports(config) if callable(reports) else reports, 1):
            report = {"training_iteration": step} | report
            if self.scheduler.on_trial_result(self.controller, trial, report) == "STOP":
                break
            if self.search:
                self.search.on_trial_result(trial_id, report)
        self.scheduler.on_trial_complete(self.controller, trial, report)
        if self.search:
            self.search.on_trial_complete(trial_id, report)
        return step
