"""Write the experiment directory of a search, without a Ray cluster."""

import pickle

from ray import cloudpickle

from benchmarks.synthetic_experiment import write_experiment


def write_run(directory, search, objective, trial_count):
    """Run sequential trials, and save them with the searcher's state. Return their configs."""
    configs = []
    for index in range(trial_count):
        configs.append(search.suggest(f"t{index:05d}"))
        search.on_trial_complete(f"t{index:05d}", objective(configs[-1]))
    write_experiment(directory, configs, lambda config: [objective(config)])
    search.save(directory / "searcher-state-2027-01-01_00-00-00.pkl")
    return configs


def copy_by_pickle(search):
    return pickle.loads(cloudpickle.dumps(search))
