"""Matching the objects of a `param_space` to their saved order."""

from collections import defaultdict
from functools import partial

import pytest
from ray import tune
from ray.tune.impl.placeholder import inject_placeholders

from kendo_tune.ray_adapter.domains import build_search_space
from kendo_tune.ray_adapter.internals import TuneContext
from kendo_tune.ray_adapter.object_options import fingerprint_options, restore_option_order


class Layer:
    def __init__(self, width):
        self.width = width


def inject_options(options):
    """Return the context and the space of a run whose `param_space` has one choice."""
    resolvers = defaultdict(list)
    param_space = inject_placeholders({"option": tune.choice(options)}, resolvers)
    context = TuneContext(resolvers=resolvers)
    return context, build_search_space(param_space, None, context.objects)


@pytest.mark.parametrize(
    "options",
    [
        [set, list, dict],
        [Layer(1), Layer(2), Layer(3)],
        [lambda x: x + 1, lambda x: x + 2, lambda x: x * 2],
        [partial(round, ndigits=count) for count in range(3)],
    ],
)
def test_rotated_options_get_their_saved_order(options):
    saved = fingerprint_options(inject_options(options)[1])
    context, _ = inject_options([*options[1:], options[0]])
    restore_option_order(context, saved)
    assert list(context.objects.values()) == options


def test_updated_instance_takes_the_position_of_the_missing_one():
    saved = fingerprint_options(inject_options([Layer(1), Layer(2)])[1])
    context, _ = inject_options([Layer(2), Layer(7)])
    restore_option_order(context, saved)
    assert [layer.width for layer in context.objects.values()] == [7, 2]


def test_replaced_class_raises():
    saved = fingerprint_options(inject_options([set, dict])[1])
    with pytest.raises(ValueError, match="tuple instead of dict"):
        restore_option_order(inject_options([tuple, set])[0], saved)
