"""Call a searcher's hooks directly, without a Ray cluster."""

import uuid

from ray import tune

from kendo_tune import KendoSearch

UNIT_SQUARE = {"x": tune.uniform(0, 1), "y": tune.uniform(0, 1)}


def make_searcher(space=UNIT_SQUARE, seed=0, metric="loss", mode="min", **options):
    return KendoSearch(space, metric, mode, seed=seed, **options)


def suggest_trial(search):
    """Return a new trial ID and the config suggested for it."""
    trial_id = uuid.uuid4().hex
    return trial_id, search.suggest(trial_id)


def complete_trial(search, trial_id, config, objective):
    """Report and return `objective(config)`; a RuntimeError reports a crash and returns None."""
    try:
        value = objective(config)
    except RuntimeError:
        search.on_trial_complete(trial_id, error=True)
        return None
    search.on_trial_complete(trial_id, value if isinstance(value, dict) else {"loss": value})
    return value


def run_trials(search, objective, trial_count, workers=1):
    """Return the configs and values of `trial_count` trials, `workers` of them concurrent."""
    running, configs, values = [], [], []
    request_count = 0
    while True:
        if request_count < trial_count:
            request_count += 1
            trial_id, config = suggest_trial(search)
            if config != search.FINISHED:
                running.append((trial_id, config))
                if len(running) < workers:
                    continue
        if not running:
            break
        trial_id, config = running.pop(0)
        configs.append(config)
        values.append(complete_trial(search, trial_id, config, objective))
    assert search.fallback_count == 0
    return configs, values


def are_distinct(configs):
    return len(set(map(repr, configs))) == len(configs)
