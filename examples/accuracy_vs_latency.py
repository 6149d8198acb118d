"""Trade a network's accuracy against its measured latency, stopping poor trials early."""

import argparse
import tempfile
import timeit
from pathlib import Path

import torch
from ray import tune
from sklearn.datasets import load_digits
from torch import nn

from kendo_tune import KendoSearch, ParetoScheduler, pareto_front

EPOCHS = 9
SPACE = {
    "lr": tune.loguniform(1e-4, 1e-1),
    "width": tune.lograndint(4, 512),
    "depth": tune.randint(1, 4),
}


def train(config, images, labels):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, y = torch.tensor(images / 16).float().to(device), torch.tensor(labels).to(device)
    train_indices, validation_indices = torch.randperm(len(y)).split(1200)
    model, input_size = nn.Sequential(), 64
    for _ in range(config["depth"]):
        model.extend([nn.Linear(input_size, config["width"]), nn.ReLU()])
        input_size = config["width"]
    model.append(nn.Linear(input_size, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])

    @torch.no_grad()
    def predict():
        return model(x[validation_indices]).argmax(1).cpu()

    # The minimum over repeats is the least sensitive to other load on the machine.
    latency_ms = 1000 * min(timeit.repeat(predict, number=1, repeat=20))
    for epoch in range(1, EPOCHS + 1):
        for batch in train_indices[torch.randperm(len(train_indices))].split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
        accuracy = (predict() == y[validation_indices].cpu()).float().mean().item()
        with tempfile.TemporaryDirectory() as directory:
            checkpoint = None
            if epoch == EPOCHS:
                torch.save(model.state_dict(), Path(directory) / "model.pt")
                checkpoint = tune.Checkpoint.from_directory(directory)
            tune.report({"accuracy": accuracy, "latency_ms": latency_ms}, checkpoint=checkpoint)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--gpus", type=float, default=0, help="GPUs per trial")
    parser.add_argument("--storage", help="a path or a URI that every node can write to")
    args = parser.parse_args()
    images, labels = load_digits(return_X_y=True)
    trainable = tune.with_parameters(train, images=images, labels=labels)

    results = tune.Tuner(
        tune.with_resources(trainable, {"CPU": 1, "GPU": args.gpus}),
        param_space=SPACE,
        tune_config=tune.TuneConfig(
            search_alg=KendoSearch(metric=["accuracy", "latency_ms"], mode=["max", "min"]),
            scheduler=ParetoScheduler(max_t=EPOCHS, reduction_factor=3),
            num_samples=args.trials,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(storage_path=args.storage, verbose=0),
    ).fit()

    epoch_count = sum(result.metrics.get("training_iteration", 0) for result in results)
    print(f"Trained {epoch_count} of {EPOCHS * len(results)} epochs. Pareto front:")
    print(pareto_front(results).drop(columns="checkpoint").to_string(index=False))


if __name__ == "__main__":
    main()
