"""The validated options of a study."""

from __future__ import annotations

import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any

from kendo_tune.acquisition.scalarisation import Scalarisation, ScalarisationKind
from kendo_tune.gp.kernel_set import Kernels
from kendo_tune.models.presets import Preset, get_preset
from kendo_tune.space.sampler import Constraint
from kendo_tune.space.search_space import Config
from kendo_tune.trials.objectives import Names, ObjectiveSpec, to_float

ReferencePoint = Sequence[float] | Mapping[str, float]
# The default mode under goal="learn", whose acquisition function does not depend on the sign.
LEARNING_MODE = "max"


def generate_seed() -> int:
    return secrets.randbits(63)


@dataclass(frozen=True)
class Settings:
    """The fields other than `objectives` are the `KendoSearch` arguments of the same name."""

    objectives: ObjectiveSpec
    seed: int = field(default_factory=generate_seed)
    constraints: Sequence[Constraint] = ()
    preset: str = "default"
    scalarisation: ScalarisationKind | None = None
    concentration: float = 1.0
    reference_point: ReferencePoint | None = None
    goal: str = "optimize"
    kernels: Kernels | None = None
    min_gain: float | None = None
    prior: Config | None = None  # with Ray-free domains

    def __post_init__(self) -> None:
        if not (isinstance(self.seed, Integral) and 0 <= self.seed < 2**63):
            raise ValueError(f"seed must be an integer from 0 to 2**63 - 1; got {self.seed!r}.")
        object.__setattr__(self, "seed", int(self.seed))
        constraints = self.constraints
        if not (isinstance(constraints, list | tuple) and all(map(callable, constraints))):
            raise TypeError(
                "constraints must be a list of functions from a config to a bool; got "
                f"{constraints!r}. Pass bounds on metrics as outcome_constraints."
            )
        if self.prior and self.goal == "learn":
            raise ValueError("goal='learn' does not use a prior, which locates an optimum.")
        for name in ("fidelity", "repeats"):
            if getattr(self.objectives, name) and self.goal == "learn":
                raise ValueError(f"goal='learn' does not use {name}, which seeks the best config.")
        if self.min_gain is not None:
            object.__setattr__(self, "min_gain", self._validate_min_gain(self.min_gain))
        self.build_preset()  # validates the remaining fields

    def _validate_min_gain(self, value: Any) -> float:
        if self.goal == "learn":
            raise ValueError("goal='learn' does not use min_gain: it has no best trial to improve.")
        if isinstance(value, bool) or not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise ValueError(f"min_gain must be a positive, finite number; got {value!r}.")
        if self.objectives.objective_count > 1 and float(value) >= 1:
            raise ValueError(
                "With several objectives, min_gain is a share of the hypervolume and must be "
                f"below 1; got {value!r}."
            )
        return float(value)

    def build_preset(self) -> Preset:
        """Return the named preset with the user's overrides applied."""
        preset = get_preset(self.goal, self.preset, self.kernels)
        reference_scores = None
        if self.reference_point is not None:
            if preset.is_learning:
                raise ValueError(f"goal={self.goal!r} does not use a reference_point.")
            if not preset.acquisition.use_improvement:
                raise ValueError(f"preset={self.preset!r} does not use a reference_point.")
            reference_scores = to_reference_scores(self.reference_point, self.objectives)
        kind = self.scalarisation or preset.acquisition.scalarisation.kind
        return preset.override(
            scalarisation=Scalarisation(kind, self.concentration), reference_point=reference_scores
        )

    def with_defaults(self, metric: Names, mode: Names, default_metric: str) -> Settings:
        """Fill in a missing metric or mode. A mode without a metric gets `default_metric`."""
        objectives = self.objectives.with_defaults(metric, mode, default_metric)
        if self.goal == "learn" and not objectives.modes:
            objectives = objectives.with_defaults(None, LEARNING_MODE, default_metric)
        return replace(self, objectives=objectives)

    def require_mode(self, mode: Names) -> None:
        """Raise if trials would be ranked by a mode that may be just `LEARNING_MODE`."""
        if self.goal == "learn" and mode is None:
            raise ValueError("The run had goal='learn', which does not rank trials: pass mode.")


def to_reference_scores(point: ReferencePoint, objectives: ObjectiveSpec) -> tuple[float, ...]:
    """Convert a reference point from the metrics' units to scores, where larger is better."""
    values: Any = point
    if isinstance(point, Mapping):
        values = [point.get(metric) for metric in objectives.metrics]
    numbers = list(map(to_float, values)) if hasattr(values, "__len__") else []
    count = objectives.objective_count
    if count < 2 or len(numbers) != count or not all(map(math.isfinite, numbers)):
        raise ValueError(
            "reference_point needs a finite number for each of two or more objectives; got "
            f"{point!r} for {list(objectives.metrics)}."
        )
    return tuple((objectives.signs[:count] * numbers).tolist())
