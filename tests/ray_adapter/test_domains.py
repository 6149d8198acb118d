import copy
import math
from dataclasses import dataclass
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from ray import tune
from ray.tune.impl.placeholder import create_resolvers_map, inject_placeholders

from kendo_tune import KendoSearch
from kendo_tune.ray_adapter.domains import build_search_space
from kendo_tune.space.sampler import Sampler


def sample_configs(space, count=3000):
    space = build_search_space(space)
    points = Sampler(space, (), 0).sample_uniform(count, np.random.default_rng(0))
    return [space.to_suggestion(point) for point in points]


@pytest.mark.parametrize(
    "domain",
    [
        tune.randint(-2, 3),
        tune.lograndint(1, 9),
        tune.qrandint(3, 22, 5),
        tune.qrandint(0, 4, 1),
        tune.qlograndint(4, 32, 4),
        tune.quniform(0.1, 0.75, 0.05),
        tune.qloguniform(0.1, 0.9, 0.1),
    ],
)
def test_discrete_domains_have_the_same_support_as_in_tune(domain):
    rng = np.random.default_rng(0)
    expected = [domain.sample(random_state=rng) for _ in range(1000)]
    actual = {config["p"] for config in sample_configs({"p": domain})}
    assert actual == {round(value, 9) for value in expected}
    assert {type(value) for value in actual} == {float if isinstance(expected[0], float) else int}


def test_upper_bound_on_grid_is_included_despite_rounding_error():
    assert 0.7 / 0.05 < 14
    assert (
        max(config["p"] for config in sample_configs({"p": tune.quniform(0.1, 0.7, 0.05)})) == 0.7
    )


def test_continuous_domains_keep_their_scale_and_bounds():
    configs = sample_configs(
        {"lr": tune.loguniform(1e-6, 1e-2), "n": tune.randn(5, 2), "q": tune.qrandn(0, 1, 0.2)}
    )
    assert all(1e-6 <= c["lr"] <= 1e-2 and -1 <= c["n"] <= 11 for c in configs)
    assert np.median([math.log10(c["lr"]) for c in configs]) == pytest.approx(-4, abs=0.1)
    assert all(Fraction(str(c["q"])) % Fraction("0.2") == 0 for c in configs)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"a": {"b": tune.grid_search([1, 2])}}, "'a/b' uses grid_search"),
        ({"a": tune.choice([{"b": tune.grid_search([1])}])}, "'a/b' uses grid_search"),
        (lambda trial: None, "define-by-run"),
        ({"a": tune.uniform(1, 0)}, "'a' has no value"),
        ({"a": tune.randint(3, 3)}, "'a' has no value"),
        ({"a": tune.choice([])}, "'a' has 0 options"),
        ({"a": tune.choice(list(map(str, range(1001))))}, "'a' has 1001 options"),
        ({f"p{i}": tune.uniform(0, 1) for i in range(501)}, "limit, 500"),
    ],
)
def test_unsupported_space_raises_descriptive_error(space, message):
    with pytest.raises((TypeError, ValueError), match=message):
        KendoSearch(space, "loss", "min")


def test_options_with_the_same_domain_object_are_deduplicated():
    shared = tune.uniform(0, 1)
    options = [{"x": shared}, {"x": shared}, {"x": tune.uniform(0, 1)}]
    assert len(build_search_space({"a": tune.choice(options)}).parameters[0].options) == 2


def build_space_as_in_tune(space, plain=None):
    resolvers = create_resolvers_map()
    domains = inject_placeholders(copy.deepcopy(space), resolvers)
    objects = {r.hash: r.resolve() for group in resolvers.values() for r in group}
    return build_search_space(domains, plain, objects)


@pytest.mark.parametrize("build_space", [build_search_space, build_space_as_in_tune])
@pytest.mark.parametrize(
    ("options", "value"),
    [
        (np.array([64, 16, 32]), 32),
        (np.array([64, 16, 32], np.uint8), 32.0),
        (np.array([0.3, 0.1, 0.2], np.float32), 0.2),
        (np.array([0.3, 0.1, 0.2], np.float32), float(np.float32(0.2))),
        ([64, 16, 32], np.int64(32)),
    ],
)
def test_numpy_options_are_ordered_numbers_also_in_the_saved_definition(
    build_space, options, value
):
    space = build_space({"p": tune.choice(options)})
    for variant in (space, build_search_space(space.definition)):
        assert variant.parameters[0].ordered and variant.layout == space.layout
        assert [variant.to_config(p)["p"] for p in variant.enumerate_points()] == sorted(options)
        assert variant.parse_config({"p": value})[0].tolist() == [1]


def test_numpy_booleans_match_booleans_only():
    space = build_space_as_in_tune({"p": tune.choice(np.array([True, False]))})
    assert space.parse_config({"p": False})[0].tolist() == [1]
    assert space.parse_config({"p": 0})[1].invalid


def test_definition_describes_the_new_space_if_plain_is_outdated():
    plain = {"p": tune.choice(np.array([1, 2]))}
    space = build_space_as_in_tune({"p": tune.choice(np.array([4, 3]))}, plain)
    assert space.definition["p"].categories == [4, 3]


@dataclass(slots=True)
class OptimizerConfig:
    lr: object


@pytest.mark.parametrize("build_space", [build_search_space, build_space_as_in_tune])
@pytest.mark.parametrize(
    "value",
    [
        OptimizerConfig(tune.uniform(0, 1)),
        SimpleNamespace(groups=[OptimizerConfig({"base": tune.choice([1, 2])})]),
        tune.choice([None, OptimizerConfig(tune.uniform(0, 1))]),
    ],
)
def test_domain_inside_an_object_raises(build_space, value):
    with pytest.raises(TypeError, match=r"'train/opt' is a \w+ that contains a Tune domain"):
        build_space({"train": {"opt": value}})


def test_cyclic_object_without_domains_is_a_constant():
    constant = SimpleNamespace()
    constant.parent = constant
    assert sample_configs({"x": tune.uniform(0, 1), "c": constant}, 1)[0]["c"] is constant
