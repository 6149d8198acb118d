"""Tune a small network on scikit-learn's digits: `python examples/digits.py`."""

import argparse

import ray
import torch
from ray import tune
from sklearn.datasets import load_digits
from torch import nn

from kendo_tune import KendoSearch, best_result

SPACE = {
    "lr": tune.loguniform(1e-4, 1e-1),
    "weight_decay": tune.loguniform(1e-6, 1e-1),
    "width": tune.qlograndint(16, 256, 16),
    "dropout": tune.uniform(0, 0.6),
    "activation": tune.choice(["ReLU", "GELU", "Tanh"]),
}


def train(config, images, labels):
    torch.manual_seed(0)
    x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    train_indices, validation_indices = torch.randperm(len(y)).split(1200)
    model = nn.Sequential(
        nn.Linear(64, config["width"]),
        getattr(nn, config["activation"])(),
        nn.Dropout(config["dropout"]),
        nn.Linear(config["width"], 10),
    )
    optimizer = torch.optim.AdamW(
        model.parameters(), config["lr"], weight_decay=config["weight_decay"]
    )
    for _ in range(15):
        model.train()
        for batch in train_indices[torch.randperm(len(train_indices))].split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            logits = model.eval()(x[validation_indices])
        loss = nn.functional.cross_entropy(logits, y[validation_indices])
        accuracy = (logits.argmax(1) == y[validation_indices]).float().mean()
        tune.report({"loss": loss.item(), "accuracy": accuracy.item()})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--storage", help="an absolute path or a URI; by default ~/ray_results")
    args = parser.parse_args()
    images, labels = load_digits(return_X_y=True)

    ray.init(log_to_driver=False)  # Workers that Ray terminates at exit may print tracebacks.
    search = KendoSearch(seed=0)
    analysis = tune.run(
        tune.with_parameters(train, images=images, labels=labels),
        config=SPACE,
        metric="loss",
        mode="min",
        search_alg=search,
        num_samples=args.trials,
        max_concurrent_trials=1,  # A trial is shorter than the start-up of another worker.
        reuse_actors=True,
        storage_path=args.storage,
        verbose=0,
    )

    best = best_result(analysis)
    print(f"Best loss {best.metrics['loss']:.4f}, accuracy {best.metrics['accuracy']:.1%}")
    print("Best config:", best.config)
    print("Kernel weights:", {k: round(w, 3) for k, w in search.kernel_weights()["loss"].items()})


if __name__ == "__main__":
    main()
