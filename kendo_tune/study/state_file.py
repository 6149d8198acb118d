"""State file I/O: a header line with the format version, then a NumPy archive.

The archive's `outline` entry is the state as JSON. In it, each array or bytes value is replaced
by a reference to another entry.
"""

from __future__ import annotations

import io
import json
import math
import os
import pickle
import re
import uuid
from pathlib import Path
from typing import Any

import numpy as np

FORMAT_VERSION = 3
_HEADER = re.compile(rb"kendo-tune state (\d+)\n")
State = dict[str, Any]


class StateError(ValueError):
    """A saved state is damaged or incompatible."""


def write_state(path: str | os.PathLike[str], state: State) -> None:
    """Replace the file at `path` atomically, so that an interrupted write keeps the old file."""
    temporary_path = Path(path).with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("wb") as file:
            file.write(encode_state(state))
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def encode_state(state: State) -> bytes:
    """Return the file content for a state of JSON values, arrays and bytes."""
    arrays: dict[str, Any] = {}

    def store_array(value: np.ndarray | bytes) -> dict[str, str]:
        name = str(len(arrays))
        if isinstance(value, bytes):
            arrays[name] = np.frombuffer(value, np.uint8)
            return {"$bytes": name}
        arrays[name] = value
        return {"$array": name}

    outline = json.dumps(state, default=store_array).encode()
    archive = io.BytesIO()
    np.savez(archive, outline=np.frombuffer(outline, np.uint8), **arrays)
    return b"kendo-tune state %d\n" % FORMAT_VERSION + archive.getbuffer()


def decode_state(content: bytes, name: str) -> State:
    """Return the state in `content`, migrated to the current format. Errors cite `name`."""
    header = _HEADER.match(content)
    if header and int(header[1]) > FORMAT_VERSION:
        raise StateError(
            f"{name} has state format {int(header[1])}, from a newer kendo-tune; this version "
            f"reads formats up to {FORMAT_VERSION}. Upgrade kendo-tune."
        )
    try:
        if not header:
            raise ValueError("invalid header line")
        state = _read_archive(content[header.end() :])
    except Exception as error:  # zipfile and NumPy have no common exception type
        raise StateError(
            f"{name} is damaged, or is not a KendoSearch state file ({error}). To continue from "
            "the trial logs, move it out of its directory and use KendoSearch.from_experiment."
        ) from error
    for migrate_state in (_migrate_format_1, _migrate_format_2)[int(header[1]) - 1 :]:
        state = migrate_state(state)
    return state


def _read_archive(content: bytes) -> State:
    """Parse the archive. The ZIP checksums detect corruption in every entry that is read."""
    with np.load(io.BytesIO(content)) as arrays:

        def resolve_reference(node: dict[str, Any]) -> Any:
            if "$bytes" in node:
                return arrays[node["$bytes"]].tobytes()
            return arrays[node["$array"]] if "$array" in node else node

        return json.loads(arrays["outline"].tobytes(), object_hook=resolve_reference)


def _migrate_format_1(state: State) -> State:
    """Format 1 has no goal, custom kernels or source tasks, and one hyperparameter matrix."""
    surrogates = state["optimizer"]["surrogates"]
    surrogates["thetas"] = {
        key: dict(zip(("rbf", "matern32", "matern52"), rows, strict=True))
        for key, rows in surrogates["thetas"].items()
    }
    settings = {"goal": "optimize"} | state["settings"]
    return state | {"settings": settings, "kernels": pickle.dumps(None), "related": []}


def _migrate_format_2(state: State) -> State:
    """Format 2 has no end reasons, gaps or repeats. Its stopped trials may have finished."""
    history, rungs = state["history"], state["rungs"]
    # Indexed by status: none, completed, unknown, crashed, interrupted.
    reasons = np.array([0, 1, 6, 9, 8], np.int8)[history["columns"]["status"]]
    reasons[(reasons == 6) & np.isin(history["ids"], rungs["cut"])] = 4  # pruned
    history["columns"]["end_reason"] = reasons
    for table in (history, rungs):
        table["tallies"] = {key: _migrate_tally(tally) for key, tally in table["tallies"].items()}
        table["gaps"] = {"interior": [], "leading": []}
    del state["stop"]
    state["optimizer"]["curves"] = {"thetas": [], "members": [], "fitted_at": 0}
    state["optimizer"]["summary"] = None
    state["optimizer"]["fidelity"] = {"fits": [], "level_counts": []}
    state["settings"]["min_gain"] = None
    state["settings"]["goals"] += [None, None]  # fidelity and repeats
    return state | {
        "prior": pickle.dumps(None),
        "suggestion_count": len(history["ids"]),
        "scheduler": {"decided_at": [], "resume_evidence": 0, "lost_progress": []},
        "repeats": None,
        "pending_reasons": {},
        "experiment": None,
        "parents": [],
        "fingerprints": {},
    }


def _migrate_tally(tally: State) -> State:
    """Format 2 has parallel lists by outcome, and accumulates a NaN report as -inf."""
    series = []
    for recent, best, total, count in zip(
        *(tally[key] for key in ("recent", "best", "sums", "counts")), strict=True
    ):
        finite = [pair for pair in recent if math.isfinite(pair[1])]
        if not (finite and math.isfinite(total)):
            total, count = sum(score for _, score in finite), len(finite)
        series.append(
            {
                "recent": finite,
                "best": best,
                "sum": total,
                "count": count,
                "finite_step": finite[-1][0] if finite else -math.inf,
                "nan_count": int(bool(recent) and not math.isfinite(recent[-1][1])),
                "leading_gap": 0,
                "longest_gap": 0,
                "infinite": False,
            }
        )
    return {"step": tally["step"], "progress": tally["progress"], "series": series, "last": []}
