"""Ray Train with two workers per trial: `python examples/integrations/ray_train.py`."""

import argparse

import ray.train
import torch
from ray import tune
from ray.train.torch import TorchTrainer, prepare_model
from ray.tune.integration.ray_train import TuneReportCallback
from torch import nn

from kendo_tune import KendoSearch, best_result


def train_on_worker(config):
    context = ray.train.get_context()
    x = torch.randn(768, 8, generator=torch.Generator().manual_seed(0))
    y = (x[:, :1] * x[:, 1:2]).tanh()
    shard = torch.arange(context.get_world_rank(), 512, context.get_world_size())
    width = config["width"]
    model = prepare_model(nn.Sequential(nn.Linear(8, width), nn.GELU(), nn.Linear(width, 1)))
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])
    for _ in range(10):
        for batch in shard.split(32):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x[batch]), y[batch]).backward()
            optimizer.step()
    with torch.no_grad():
        loss = nn.functional.mse_loss(model(x[512:]), y[512:]).item()
    ray.train.report({"loss": loss, "workers": context.get_world_size()})


def train(config):
    """Start a Train V2 trainer, which Tune cannot run directly, and forward its reports."""
    TorchTrainer(
        train_on_worker,
        train_loop_config=config,
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(
            name=f"train-{tune.get_context().get_trial_id()}",
            storage_path=tune.get_context().get_storage().trial_fs_path,
            callbacks=[TuneReportCallback()],
        ),
    ).fit()


def main(trial_count):
    results = tune.Tuner(
        # The trial only waits for its workers. Tune does not account for their resources,
        # so max_concurrent_trials must leave enough CPUs free.
        tune.with_resources(train, {"cpu": 0.0, "memory": 1}),
        param_space={"lr": tune.loguniform(1e-4, 1e-1), "width": tune.lograndint(8, 256)},
        tune_config=tune.TuneConfig(
            metric="loss",
            mode="min",
            search_alg=KendoSearch(),
            num_samples=trial_count,
            max_concurrent_trials=1,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(verbose=0),
    ).fit()
    print("Best config:", best_result(results).config)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10)
    main(parser.parse_args().trials)
