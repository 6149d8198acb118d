import pytest

from tests.searcher_helpers import (
    make_searcher,
)


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        (lambda config: config["x"] > 2, "None of 200,000 configs satisfies the constraints"),
        (lambda config: config["z"] > 0, r"constraints\[0\] failed.*KeyError"),
        (lambda config: config["x"] - 0.5, "True or False"),
    ],
)
def test_invalid_constraints_raise_at_construction(constraint, message):
    with pytest.raises(ValueError, match=message):
        make_searcher(constraints=[constraint])
