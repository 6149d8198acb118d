"""The domains that define a search space. They compare by identity, as Tune's domains do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

NORMAL_TRUNCATION_STDS = 3  # a normal domain is searched within this many standard deviations


@dataclass(frozen=True, eq=False)
class NumericDomain:
    """The numbers from `low` to `high`, inclusive; only multiples of `step` if that is not 0."""

    low: float
    high: float
    step: float | Fraction = 0
    log: bool = False
    integer: bool = False
    bounded: bool = True  # False if `low` and `high` truncate an unbounded distribution


@dataclass(frozen=True, eq=False)
class ChoiceDomain:
    """A categorical parameter. Its options may contain further domains."""

    options: Sequence[Any]


# The default repr is the same for all functions, apart from the address that `format_label` strips.
@dataclass(frozen=True, eq=False, repr=False)
class FunctionDomain:
    """A value that `sample(config=...)` computes from the suggestion. It is not modelled."""

    sample: Callable[..., Any]


Domain = NumericDomain | ChoiceDomain | FunctionDomain
