"""Modified presets, which ablation benchmarks use."""

import pytest

from kendo_tune.models.presets import PRESETS, register_preset
from tests.preset_helpers import use_modified_preset
from tests.searcher_helpers import make_searcher, run_trials
from tests.trainables import evaluate_quadratic


def suggest_configs(preset):
    def evaluate_metrics(config):
        return {"loss": evaluate_quadratic(config), "price": 100 ** config["x"]}

    search = make_searcher(preset=preset, cost="price")
    return run_trials(search, evaluate_metrics, 14, workers=4)[0]


def test_unmodified_registered_preset_suggests_the_default_configs():
    with use_modified_preset() as preset:
        assert suggest_configs(preset) == suggest_configs("default")


@pytest.mark.parametrize(
    "changes",
    [
        {"use_additive_member": False},
        {"use_improvement": False},
        {"max_exploration_scale": 1.0},
        {"cost_exponent": 0.0},
        {"use_quadratic_mean": False},
        {"select_training_rows": lambda history, ranked_rows: ranked_rows[:4]},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_modified_preset_changes_the_suggestions(changes):
    with use_modified_preset(**changes) as preset:
        assert suggest_configs(preset) != suggest_configs("default")


@pytest.mark.parametrize(
    "changes", [{"use_disagreement": False}, {"ideal_gap_ratio": 0.0}, {"gap_warp_scales": (0.3,)}]
)
def test_modified_preset_changes_the_suggestions_for_two_objectives(changes):
    def suggest_for_two_objectives(preset):
        search = make_searcher(metric=["loss", "x"], mode=["min", "min"], preset=preset)
        return run_trials(search, lambda c: {"loss": evaluate_quadratic(c), "x": c["x"]}, 8)[0]

    with use_modified_preset(**changes) as preset:
        assert suggest_for_two_objectives(preset) != suggest_for_two_objectives("default")


def test_override_rejects_an_unknown_field():
    with pytest.raises(TypeError, match="use_trends"):
        PRESETS["default"].override(use_trends=False)


def test_builtin_preset_cannot_be_replaced():
    with pytest.raises(ValueError, match="built-in"):
        register_preset("default", PRESETS["paper"])
