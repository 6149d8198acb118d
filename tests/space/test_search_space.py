import itertools
import math
from collections import namedtuple
from unittest.mock import Mock

import numpy as np
import pytest
from ray import tune
from ray.tune.utils import flatten_dict

from kendo_tune import KendoSearch
from kendo_tune.ray_adapter.domains import build_search_space
from kendo_tune.space import config_parser
from kendo_tune.space.domains import ChoiceDomain, FunctionDomain, NumericDomain
from kendo_tune.space.encoding import hash_points
from kendo_tune.space.sampler import Sampler
from kendo_tune.space.search_space import SearchSpace
from tests.searcher_helpers import (
    UNIT_SQUARE,
    are_distinct,
    make_searcher,
    run_trials,
    suggest_trial,
)
from tests.trainables import Norm


def sample_space(rng, depth=0):
    def sample_node():
        low = int(rng.integers(1, 9))
        leaves = [
            lambda: tune.uniform(-low, low),
            lambda: tune.loguniform(10.0**-low, 1),
            lambda: tune.quniform(0, low, 0.05),
            lambda: tune.qloguniform(0.01, low, 0.01),
            lambda: tune.randint(-low, low),
            lambda: tune.lograndint(low, 1000),
            lambda: tune.qrandint(low, 100, 7),
            lambda: tune.qlograndint(low, 512, 16),
            lambda: tune.randn(low, 2),
            lambda: tune.qrandn(low, 2, 0.5),
            lambda: tune.choice([3, low + 3, 0.5]),
            lambda: tune.choice([None, "none", True, 1, (1, 2), [1, 2], Norm.BATCH, int, len]),
            lambda: low,
        ]
        containers = [
            lambda: sample_space(rng, depth + 1),
            lambda: [sample_node() for _ in range(2)],
            lambda: tune.choice(
                [{"kind": k} | sample_space(rng, depth + 1) for k in "ab"] + [None]
            ),
        ]
        factories = leaves + containers * (depth < 2)
        return factories[rng.integers(len(factories))]()

    return {f"p{i}": sample_node() for i in range(rng.integers(1, 5))}


@pytest.mark.parametrize("seed", range(60))
def test_random_space_round_trips_between_points_and_configs(seed):
    rng = np.random.default_rng(seed)
    space = build_search_space(sample_space(rng) | {"x": tune.uniform(0, 1)})
    sampler = Sampler(space, (), seed)
    points = sampler.sample_uniform(10, rng)
    for point in np.concatenate([points, sampler.sample_local(points, 10, (0.01, 2), rng)]):
        config = space.to_config(point)
        for variant in (config, flatten_dict(config)):
            parsed_point, result = space.parse_config(variant)
            assert not (result.errors or result.out_of_range or result.unexpected)
            assert hash_points(parsed_point[None]) == hash_points(point[None])
        assert np.isfinite(space.encoding.to_features(point[None])).all()


def test_options_are_unchanged_before_and_after_restore(tmp_path):
    options = [
        None,
        [1, 2],
        (1, 2),
        {},
        Norm.LAYER,
        dict,
        math.sqrt,
        namedtuple("Pair", "a b")(3, 4),
        1,
        True,
    ]
    search = make_searcher({"option": tune.choice(options), "layers": [7, {"on": True}]})
    configs, _ = run_trials(search, lambda config: 1.0, 3)
    search.save(tmp_path / "state")
    restored = KendoSearch()
    restored.restore(tmp_path / "state")
    configs += run_trials(restored, lambda config: 1.0, 20)[0]
    assert sorted(repr(config["option"]) for config in configs) == sorted(map(repr, options))
    assert all(config["layers"] == [7, {"on": True}] for config in configs)


def test_finite_conditional_space_is_exhausted_without_duplicates():
    inner = {"kind": "b", "size": tune.choice([1, {"deep": tune.randint(0, 3)}])}
    space = {"net": tune.choice([{"kind": "a"}, inner]), "flag": tune.choice([True, False])}
    configs, _ = run_trials(make_searcher(space), lambda config: len(repr(config)), 30)
    assert len(configs) == 10
    assert are_distinct(configs)


def test_sample_from_in_searcher_space_receives_suggested_config():
    _, config = suggest_trial(
        make_searcher(UNIT_SQUARE | {"twice": tune.sample_from(lambda config: 2 * config["x"])})
    )
    assert config["twice"] == 2 * config["x"]


def test_space_is_constructed_from_ray_free_domains():
    space = SearchSpace(
        {
            "depth": NumericDomain(1, 3, integer=True),
            "rate": NumericDomain(0.1, 0.2, step=0.05),
            "activation": ChoiceDomain(["relu", "tanh"]),
            "width": FunctionDomain(lambda config: 8 * config["depth"]),
        }
    )
    points = space.enumerate_points()
    assert space.size == len(points) == 18
    expected = {"depth": 3, "rate": 0.15, "activation": "relu", "width": 24}
    assert expected in [space.to_suggestion(point) for point in points]


def test_layout_matches_the_strings_in_state_files():
    options = [{"kind": "a", 1: (None, Norm.BATCH, tune.uniform(0, 1))}, 0.5]
    assert build_search_space({"net": tune.choice(options)}).layout == [
        "net 0.0 1.0 1 False None [{'kind': 'a', '1': [None, Ellipsis, Slot(index=1)]}, 0.5]",
        "net/1/2 0.0 1.0 0 False (0, 0) []",
    ]


def test_space_with_sample_from_is_never_exhausted_and_repeats_the_best_point():
    space = {"depth": tune.choice([1, 2, 3]), "noise": tune.sample_from(lambda config: 0)}
    configs, _ = run_trials(make_searcher(space), lambda config: abs(config["depth"] - 2), 15)
    depths = [config["depth"] for config in configs]
    assert len(depths) == 15 and sorted(depths[:3]) == [1, 2, 3]
    assert depths[5:].count(2) > 5


def test_only_feasible_points_with_a_sample_from_value_are_repeated():
    sampled = {"name": "b", "seed": tune.sample_from(lambda config: 0)}
    space = {"net": tune.choice([{"name": "a"}, sampled]), "depth": tune.randint(0, 3)}
    search = make_searcher(space, constraints=[lambda config: config["depth"] > 0])
    configs, _ = run_trials(search, lambda config: config["depth"], 10)
    assert [config["net"]["name"] for config in configs].count("a") == 2
    assert len(configs) == 10 and min(config["depth"] for config in configs) == 1


def test_space_of_constants_has_one_config():
    assert run_trials(make_searcher({"depth": 3}), lambda config: 1.0, 4)[0] == [{"depth": 3}]


def test_space_of_sample_from_only_is_sampled_for_every_trial():
    counter = itertools.count()
    search = make_searcher({"seed": tune.sample_from(lambda config: next(counter))})
    assert run_trials(search, lambda config: config["seed"], 12)[1] == list(range(12))


def test_parsing_compares_few_options_of_a_large_choice(monkeypatch):
    space = build_search_space({"n": tune.choice(range(5000)), "s": tune.choice(list("abcdefgh"))})
    spy = Mock(wraps=config_parser.are_equal)
    monkeypatch.setattr(config_parser, "are_equal", spy)
    assert space.parse_config({"n": 4321.0, "s": "g"})[0].tolist() == [4321, 6]
    assert spy.call_count == 2


def test_features_are_one_hot_and_zero_for_an_inactive_choice():
    branch = {"act": tune.choice(list("abc"))}
    space = build_search_space({"net": tune.choice([None, branch]), "x": tune.uniform(0, 4)})
    features = space.encoding.to_features(np.array([[0, np.nan, 1], [1, 2, 2]]))
    np.testing.assert_allclose(features, [[1, 0, 0, 0, 0.25], [0, 0, 0, 0.5**0.5, 0.5]])
