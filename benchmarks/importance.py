"""Compare the report's importances for short ASHA runs with those of whole tables of trainings.

python -m benchmarks.importance --data data --seeds 20
"""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.inspection import permutation_importance

from benchmarks.report import Config, write_asha_experiment
from kendo_tune import Report

_TIE_RATIO = 0.75  # a parameter with this fraction of the top reference share is also correct


class CurveTable:
    """Recorded trainings, in the format that docs/benchmarks.md describes."""

    def __init__(self, path: Path) -> None:
        with np.load(path) as file:
            self.specs = json.loads(file["header"].item())["parameters"]
            self.unit, self.curves, self.lengths = file["unit"], file["curves"], file["lengths"]
        self.final_losses = self.curves[np.arange(len(self.lengths)), self.lengths - 1]

    def compute_reference_shares(self) -> pd.Series:
        """Return held-out permutation importances of the final loss, clipped at its median."""
        losses = np.nan_to_num(self.final_losses.astype(float), nan=np.inf)
        y, is_held_out = np.minimum(losses, np.median(losses)), np.arange(len(losses)) % 3 == 0
        forest = ExtraTreesRegressor(60, min_samples_leaf=2, random_state=0)
        forest.fit(self.unit[~is_held_out], y[~is_held_out])
        result = permutation_importance(
            forest, self.unit[is_held_out], y[is_held_out], random_state=0
        )
        shares = pd.Series(result.importances_mean.clip(0), [s["name"] for s in self.specs])
        return shares / shares.sum()

    def write_run(self, directory: Path, trial_count: int, seed: int) -> Path:
        """Write a random search under ASHA."""
        rows = np.random.default_rng(seed).choice(len(self.unit), trial_count, replace=False)
        configs, remaining_rows = list(map(self._decode_config, rows)), iter(rows)

        def train(config: Config, length: int) -> list[Config]:
            row = next(remaining_rows)
            return [{"loss": loss} for loss in self.curves[row, : self.lengths[row]].tolist()]

        return write_asha_experiment(directory, configs, train, int(self.lengths.max()))

    def _decode_config(self, row: int) -> Config:
        config = {}
        for spec, unit in zip(self.specs, self.unit[row].tolist(), strict=True):
            low, high, choices = spec.get("low"), spec.get("high"), spec.get("choices")
            if spec["kind"] == "choice":
                config[spec["name"]] = choices[round(unit * (len(choices) - 1))]
                continue
            value = low * (high / low) ** unit if spec["log"] else low + (high - low) * unit
            config[spec["name"]] = round(value) if spec["kind"] == "int" else value
        return config


def score_shares(shares: pd.Series, reference: pd.Series) -> dict[str, float]:
    return {
        "top is correct": float(reference[shares.idxmax()] >= _TIE_RATIO * reference.max()),
        "overlap": float(np.minimum(shares.reindex(reference.index), reference).sum()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--seeds", type=int, default=20)
    options, scores = parser.parse_args(), []
    for path in sorted(options.data.glob("curves/*.npz")):
        table = CurveTable(path)
        reference = table.compute_reference_shares()
        for seed in range(options.seeds):
            with tempfile.TemporaryDirectory() as directory:
                run = table.write_run(Path(directory, "run"), options.trials, seed)
                importance = Report(run, "loss", "min").tables["importance"]
            shares = importance.set_index("parameter")["total"]
            scores.append({"table": path.stem} | score_shares(shares, reference))
    means = pd.DataFrame(scores).groupby("table").mean()
    print(pd.concat([means, means.mean().to_frame("mean").T]).round(2))


if __name__ == "__main__":
    main()
