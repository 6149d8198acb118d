"""Find the files of one run in an experiment directory.

Runs with the same name share a directory. Each run, and each restore of a run, is a session
whose file names contain its start time. Sessions belong to the same run if they share a trial.
"""

from __future__ import annotations

import contextlib
import json
import math
import pickle
from collections.abc import Iterable
from fnmatch import fnmatch
from functools import cached_property
from typing import Any

import pyarrow.fs

from kendo_tune.ray_adapter import internals
from kendo_tune.ray_adapter.internals import EXPERIMENT_STATE_PATTERN, SnapshotSummary
from kendo_tune.trials.repeats import RepeatGroup


class RunFiles:
    """The files of the run that contains `trial_ids`.

    Args:
        snapshot_path: The snapshot that the trials were loaded from, if known. Later sessions of
            the run are then ignored.
    """

    def __init__(
        self,
        filesystem: pyarrow.fs.FileSystem,
        directory: str,
        trial_ids: Iterable[str],
        snapshot_path: str | None = None,
    ) -> None:
        self.filesystem, self.directory, self._trial_ids = filesystem, directory, set(trial_ids)
        files = filesystem.get_file_info(pyarrow.fs.FileSelector(directory, allow_not_found=True))
        self._files = {file.base_name: file for file in files}
        self._snapshot_names = sorted(
            name for name in self._files if fnmatch(name, EXPERIMENT_STATE_PATTERN)
        )
        self._own_names = self._find_own_snapshots((snapshot_path or "").rpartition("/")[2])

    @cached_property
    def origin(self) -> tuple[str, bytes]:
        """The directory and its pickled filesystem, as an extending run saves them."""
        return self.directory, pickle.dumps(self.filesystem)

    @property
    def snapshot_path(self) -> str | None:
        """The path of the run's latest snapshot, or None if the directory has none."""
        return self._files[self._own_names[-1]].path if self._own_names else None

    def read_latest(self, pattern: str) -> tuple[bytes, str] | None:
        """Return the content and path of the run's latest file; `*` in `pattern` is the session."""
        prefix, suffix = EXPERIMENT_STATE_PATTERN.split("*")
        # A driver that is killed during an upload leaves a session without some of its files.
        for snapshot_name in reversed(self._own_names):
            session = snapshot_name.removeprefix(prefix).removesuffix(suffix)
            for name, file in self._files.items():
                if fnmatch(name, pattern.replace("*", f"{session}*")):
                    return self._read_file(name), file.path
        return None

    def unpickle_latest(self, pattern: str) -> Any:
        """Return None if the run has no such file, or if it cannot be unpickled here."""
        latest = self.read_latest(pattern)
        return None if latest is None else _try_unpickle(latest[0])

    @cached_property
    def repeat_groups(self) -> dict[str, RepeatGroup]:
        """The group of each trial that a `Repeater` created, by trial id."""
        generator_state = self.unpickle_latest(internals.SEARCH_GENERATOR_PATTERN)
        return {} if generator_state is None else internals.get_repeat_groups(generator_state)

    @cached_property
    def tuner_state(self) -> Any:
        """The unpickled `Tuner` that started the run, or None."""
        if internals.TUNER_FILE not in self._files or not self._own_names:
            return None
        state = _try_unpickle(self._read_file(internals.TUNER_FILE))
        if state is None or self._own_names == self._snapshot_names:
            return state
        # Each Tuner overwrites the file before its run starts, and `tune.run` leaves it in place.
        # A copy of the directory may lose the modification time, so compare the metrics too.
        modified_at = self._files[internals.TUNER_FILE].mtime
        write_time = math.inf if modified_at is None else modified_at.timestamp()
        later_names = (name for name, s in self._summaries.items() if s.start_time >= write_time)
        owner_name = next(later_names, self._snapshot_names[-1])
        metric, _ = internals.get_tuner_objective(state)
        has_same_metric = metric is None or metric == self._summaries[self._own_names[-1]].metric
        return state if self._is_own(owner_name) and has_same_metric else None

    @cached_property
    def may_have_been_stopped(self) -> bool:
        """Whether Tune may have terminated all live trials at once, as a time budget does."""
        latest = self.read_latest(EXPERIMENT_STATE_PATTERN)
        return latest is None or internals.may_have_stopped_all_trials(latest[0])

    def _find_own_snapshots(self, loaded_name: str) -> list[str]:
        """Return the names of the run's snapshots, oldest first."""
        if self._snapshot_names == [loaded_name]:
            return [loaded_name]
        names = list(filter(self._is_own, self._snapshot_names))
        if loaded_name in names:
            return names[: names.index(loaded_name) + 1]
        if not names and loaded_name in self._snapshot_names:  # a run without trials
            return [loaded_name]
        return names

    def _is_own(self, snapshot_name: str) -> bool:
        return not self._trial_ids.isdisjoint(self._summaries[snapshot_name].trial_ids)

    @cached_property
    def _summaries(self) -> dict[str, SnapshotSummary]:
        summaries = dict.fromkeys(self._snapshot_names, SnapshotSummary())
        for name in summaries:
            with contextlib.suppress(json.JSONDecodeError):  # another run may be writing it
                summaries[name] = internals.summarise_snapshot(self._read_file(name))
        return summaries

    def _read_file(self, name: str) -> bytes:
        with self.filesystem.open_input_stream(self._files[name].path) as stream:
            content: bytes = stream.readall()
        return content


def _try_unpickle(content: bytes) -> Any:
    with contextlib.suppress(Exception):  # unpickling imports user modules, which can raise
        return pickle.loads(content)
    return None
