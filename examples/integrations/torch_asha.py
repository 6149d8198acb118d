"""Plain PyTorch with checkpoints and ASHA: `python examples/integrations/torch_asha.py`."""

import argparse
import tempfile

import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from torch import nn

from kendo_tune import KendoLogger, KendoSearch, best_result

EPOCHS = 9


def make_dataset():
    x = torch.randn(1024, 8, generator=torch.Generator().manual_seed(0))
    return x, (x[:, :1] * x[:, 1:2]).tanh()


def build_model(config):
    return nn.Sequential(nn.Linear(8, config["width"]), nn.GELU(), nn.Linear(config["width"], 1))


def load_state(checkpoint):
    with checkpoint.as_directory() as directory:
        return torch.load(f"{directory}/state.pt")


def train(config):
    x, y = make_dataset()
    model = build_model(config)
    last_epoch = 0
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])
    if checkpoint := tune.get_checkpoint():  # Set after a node failure or a restore.
        model_state, optimizer_state, last_epoch = load_state(checkpoint)
        model.load_state_dict(model_state)
        optimizer.load_state_dict(optimizer_state)
    for epoch in range(last_epoch + 1, EPOCHS + 1):
        for batch in torch.randperm(768).split(32):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x[batch]), y[batch]).backward()
            optimizer.step()
        loss = nn.functional.mse_loss(model(x[768:]), y[768:]).item()
        with tempfile.TemporaryDirectory() as directory:
            torch.save((model.state_dict(), optimizer.state_dict(), epoch), f"{directory}/state.pt")
            tune.report({"loss": loss}, checkpoint=tune.Checkpoint.from_directory(directory))


def main(trial_count):
    results = tune.Tuner(
        train,
        param_space={"lr": tune.loguniform(1e-4, 1e-1), "width": tune.lograndint(8, 256)},
        tune_config=tune.TuneConfig(
            metric="loss",
            mode="min",
            search_alg=KendoSearch(),
            scheduler=ASHAScheduler(max_t=EPOCHS, reduction_factor=3),
            num_samples=trial_count,
            max_concurrent_trials=2,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(callbacks=[KendoLogger()], verbose=0),
    ).fit()
    best = best_result(results)
    x, y = make_dataset()
    model = build_model(best.config)
    model.load_state_dict(load_state(best.checkpoint)[0])
    print("Best config:", best.config)
    print(f"Loss of its checkpoint: {nn.functional.mse_loss(model(x[768:]), y[768:]).item():.4f}")
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=30)
    main(parser.parse_args().trials)
