import copy

import pytest
from ray import tune
from ray.tune.impl.placeholder import create_resolvers_map, inject_placeholders

from kendo_tune import KendoSearch
from tests.searcher_helpers import (
    UNIT_SQUARE,
    make_searcher,
    run_trials,
)
from tests.trainables import Norm


def to_unresolved_space(space):
    return inject_placeholders(copy.deepcopy(space), create_resolvers_map())


OBJECT_SPACE = UNIT_SQUARE | {
    "net": {"norm": tune.choice(list(Norm)), "size": tune.sample_from(lambda c: 1)}
}


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        (lambda config: config["net"]["norm"] is not Norm.BATCH, r"'net/norm'.*space=\.\.\."),
        (lambda config: config["net"].get("size") != 1, "'net/size'.*sample_from"),
    ],
)
def test_constraint_that_reads_unresolved_value_raises(constraint, message):
    search = KendoSearch(constraints=[constraint])
    with pytest.raises(ValueError, match=message):
        search.set_search_properties("loss", "min", to_unresolved_space(OBJECT_SPACE))


def test_constraints_receive_objects_if_searcher_has_plain_space():
    search = make_searcher(
        OBJECT_SPACE, constraints=[lambda config: config["net"]["norm"] is Norm.LAYER]
    )
    assert search.set_search_properties(None, None, unresolved := to_unresolved_space(OBJECT_SPACE))
    configs, _ = run_trials(search, lambda config: config["x"], 8)
    assert {config["net"]["norm"] for config in configs} == {
        unresolved["net"]["norm"].categories[1]
    }
