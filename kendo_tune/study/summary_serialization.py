"""Convert a `HistorySummary` to and from a state dict, under the rules of `serialization`.

A summary depends on the results as they were when its job started, so an exact restore cannot
recompute it from the history.
"""

from __future__ import annotations

import torch

from kendo_tune.acquisition.optima import Optima
from kendo_tune.gp.summary import Summary
from kendo_tune.gp.warping import ClippedWarp
from kendo_tune.models.summaries import HistorySummary, OutcomeSummary
from kendo_tune.study.state_file import State

# The persisted keys, in the order of the fields.
_MEMBER_KEYS = ("theta", "constant", "quadratic", "residuals", "noise_factor", "log_evidence")
_OPTIMA_KEYS = ("x", "values", "z_scores")


def serialize_summary(summary: HistorySummary | None) -> State | None:
    if summary is None:
        return None
    outcomes = {
        str(index): {
            "rows": outcome.inducing_rows,
            "x": outcome.inducing_x.numpy(),
            "warp": [outcome.warp.raw, outcome.warp.warped],
            "members": {
                name: dict(zip(_MEMBER_KEYS, member, strict=True))
                for name, member in outcome.members.items()
            },
        }
        for index, outcome in summary.outcomes.items()
    }
    optima = {
        name: {key: tensor.numpy() for key, tensor in zip(_OPTIMA_KEYS, samples, strict=True)}
        for name, samples in summary.optima.items()
    }
    return {
        "progress": summary.progress,
        "outcomes": outcomes,
        "optima": optima,
        "job_index": summary.job_index,
    }


def deserialize_summary(state: State | None) -> HistorySummary | None:
    if state is None:
        return None
    outcomes = {
        int(index): OutcomeSummary(
            outcome["rows"],
            torch.from_numpy(outcome["x"]),
            ClippedWarp(*outcome["warp"]),
            {
                name: Summary(*(member[key] for key in _MEMBER_KEYS))
                for name, member in outcome["members"].items()
            },
        )
        for index, outcome in state["outcomes"].items()
    }
    optima = {
        name: Optima(*(torch.from_numpy(samples[key]) for key in _OPTIMA_KEYS))
        for name, samples in state["optima"].items()
    }
    return HistorySummary(state["progress"], outcomes, optima, state["job_index"])
