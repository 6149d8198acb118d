"""The job of `make slurm`: check the Ray cluster that slurm.sbatch starts, and tune on it."""

import os
import socket
import tempfile

import ray
from ray import tune

from kendo_tune import KendoSearch, best_result
from tests.tune_helpers import wait_until


@ray.remote(num_cpus=0)
def describe_node():
    return socket.gethostname(), len(os.sched_getaffinity(0))


def train(config):
    tune.report({"loss": (config["x"] - 0.3) ** 2})


def main():
    node_count = int(os.environ["SLURM_JOB_NUM_NODES"])
    cpu_count = int(os.environ["SLURM_CPUS_PER_TASK"])
    ray.init()
    wait_until(lambda: ray.cluster_resources()["CPU"] == node_count * cpu_count)
    selectors = [{"ray.io/node-id": node["NodeID"]} for node in ray.nodes()]
    refs = [describe_node.options(label_selector=selector).remote() for selector in selectors]
    usable_cpus = dict(ray.get(refs))
    print("Usable CPUs by host:", usable_cpus)
    assert list(usable_cpus.values()) == [cpu_count] * node_count

    with tempfile.TemporaryDirectory() as directory:
        results = tune.Tuner(
            tune.with_resources(train, {"CPU": cpu_count}),
            param_space={"x": tune.uniform(0, 1)},
            tune_config=tune.TuneConfig(
                search_alg=KendoSearch(metric="loss", mode="min"), num_samples=8, reuse_actors=True
            ),
            run_config=tune.RunConfig(storage_path=directory, verbose=0),
        ).fit()
        assert (len(results), results.num_errors) == (8, 0)
        print("Best config:", best_result(results).config)


if __name__ == "__main__":
    main()
