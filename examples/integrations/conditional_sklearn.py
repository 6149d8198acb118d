"""scikit-learn with a conditional space: `python examples/integrations/conditional_sklearn.py`."""

import argparse

from ray import tune
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from kendo_tune import KendoSearch, best_result

MODELS = {"svm": SVC, "trees": HistGradientBoostingClassifier}
# A trial's config has only the keys of the selected branch.
SPACE = {
    "model": tune.choice(
        [
            {"kind": "svm", "C": tune.loguniform(1e-2, 1e3), "gamma": tune.loguniform(1e-4, 1)},
            {
                "kind": "trees",
                "learning_rate": tune.loguniform(1e-2, 1),
                "max_depth": tune.randint(1, 6),
                "max_iter": 30,
            },
        ]
    )
}


def train(config):
    options = dict(config["model"])
    model = make_pipeline(StandardScaler(), MODELS[options.pop("kind")](**options))
    scores = cross_val_score(model, *load_breast_cancer(return_X_y=True), cv=3, scoring="roc_auc")
    tune.report({"auc": scores.mean()})


def main(trial_count):
    results = tune.run(
        train,
        config=SPACE,
        metric="auc",
        mode="max",
        search_alg=KendoSearch(),
        num_samples=trial_count,
        max_concurrent_trials=1,
        reuse_actors=True,
        verbose=0,
    )
    print("Best config:", best_result(results).config)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=30)
    main(parser.parse_args().trials)
