"""Read a Tune experiment directory, whichever searcher produced it."""

from __future__ import annotations

import contextlib
import math
import os
import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

import pandas as pd
import pyarrow.fs
from ray.tune import ExperimentAnalysis, ResultGrid
from ray.tune.experiment import Trial
from ray.tune.search import Searcher
from ray.tune.utils import flatten_dict

from kendo_tune.ray_adapter import internals
from kendo_tune.ray_adapter.domains import build_search_space
from kendo_tune.ray_adapter.run_files import RunFiles
from kendo_tune.ray_adapter.trial_logs import (
    TUNE_RESULT_KEYS,
    ReportFilter,
    read_external_trials,
    read_log,
)
from kendo_tune.space.search_space import Config, SearchSpace
from kendo_tune.study import serialization
from kendo_tune.study.state_file import decode_state
from kendo_tune.trials.end_reason import EndReason
from kendo_tune.trials.history import TERMINAL_STATUSES
from kendo_tune.trials.warm_start import EVALUATED_ID_PREFIX, ExternalTrial

ExperimentSource = ResultGrid | ExperimentAnalysis | str | os.PathLike[str]
_MAX_TRIALS_FOR_METRIC_NAMES = 100  # trials scanned for the names that an error message lists


class ExperimentReader:
    """A run's trials, their logs, and the saved state of its searcher.

    Of several runs in one directory, a path selects the latest.
    """

    def __init__(
        self, source: ExperimentSource, storage_filesystem: pyarrow.fs.FileSystem | None = None
    ) -> None:
        if isinstance(source, ResultGrid):
            source = internals.get_analysis(source)
        elif isinstance(source, str | os.PathLike):
            path = os.fspath(source)
            if storage_filesystem is None and "://" not in path:
                path = _resolve_local_path(path)
            source = internals.MetadataOnlyAnalysis(path, storage_filesystem=storage_filesystem)
        elif not isinstance(source, ExperimentAnalysis):
            raise TypeError(
                f"Need a ResultGrid, an ExperimentAnalysis or a path; got {type(source).__name__}."
            )
        self.analysis = source
        # A restore reverses the order of Tune's list.
        trials = sorted(source.trials, key=lambda trial: trial.run_metadata.start_time or math.inf)
        self.trials: dict[str, Trial] = {trial.trial_id: trial for trial in trials}
        self.files = RunFiles(
            internals.get_filesystem(source),
            source.experiment_path,
            self.trials,
            internals.get_snapshot_path(source),
        )
        self.read_errors: list[str] = []  # one message per skipped log line
        self.report_filter: ReportFilter | None = None  # also applies to inherited trials

    @cached_property
    def state(self) -> dict[str, Any] | None:
        """KendoSearch's last saved state, or None if the run used another searcher."""
        latest = self.files.read_latest(Searcher.CKPT_FILE_TMPL.format("*"))
        if latest is None:
            return None
        content, path = latest
        # Ray's other searchers save a pickle; Ax and Nevergrad may save JSON.
        return None if content.startswith((pickle.PROTO, b"{")) else decode_state(content, path)

    @cached_property
    def inherited_ids(self) -> set[str]:
        """The ids of the trials that the searcher took from the runs that this one extends."""
        if not (self.state and serialization.get_parent_experiments(self.state)):
            return set()
        other_ids = self._saved_reasons.keys() - self.trials.keys()
        return {trial_id for trial_id in other_ids if not trial_id.startswith(EVALUATED_ID_PREFIX)}

    def find_reader(self, trial_id: str) -> ExperimentReader | None:
        """Return the reader of the run that has the trial, or None if that run is not found."""
        if trial_id in self.trials:
            return self
        return next((parent for parent in self._parents if trial_id in parent.trials), None)

    def read_objective(self) -> tuple[str | None, str | None]:
        """Return the metric and mode given to Tune, or None where they were not saved."""
        if self.analysis.default_mode:
            return self.analysis.default_metric, self.analysis.default_mode
        tuner_state = self.files.tuner_state
        return (None, None) if tuner_state is None else internals.get_tuner_objective(tuner_state)

    def read_space(self) -> SearchSpace | None:
        """Return another searcher's space, if Tune saved it and it is supported."""
        for pattern in (internals.SEARCH_GENERATOR_PATTERN, internals.VARIANT_GENERATOR_PATTERN):
            generator_state = self.files.unpickle_latest(pattern)
            if generator_state is None:
                continue
            for param_space in internals.get_param_spaces(generator_state):
                with contextlib.suppress(ValueError, TypeError):
                    space = build_search_space(param_space)
                    return space if param_space else None
        return None

    def get_config_pairs(self) -> list[tuple[Config, Config]]:
        """Return each trial's unresolved config, with placeholders, and its resolved config."""
        return [(internals.get_unresolved_config(t), t.config) for t in self.trials.values()]

    def get_metric_names(self) -> list[str]:
        """Return the names that the first trials reported, without those that Tune adds."""
        names: set[str] = set()
        for trial in islice(self.trials.values(), _MAX_TRIALS_FOR_METRIC_NAMES):
            metrics = {k: v for k, v in trial.last_result.items() if k not in TUNE_RESULT_KEYS}
            names.update(map(str, flatten_dict(metrics)))
        return sorted(names)

    def read_dataframe(self, trial_id: str) -> pd.DataFrame:
        """Return a trial's log in the format of `Result.metrics_dataframe`."""
        return pd.json_normalize(read_log(self.trials[trial_id], []), sep="/")

    def read_trials(self, trial_ids: Iterable[str] | None = None) -> list[ExternalTrial]:
        """Return the given trials of this run; by default, all."""
        selected = [self.trials[i] for i in (self.trials if trial_ids is None else trial_ids)]
        files, trials = self.files, []
        for trial in read_external_trials(
            selected,
            self.trials.values(),
            files.repeat_groups,
            None if self.state else files,
            self.read_errors,
            self.report_filter,
        ):
            reason = self._saved_reasons.get(trial.trial_id, EndReason.NONE)
            is_ambiguous = trial.end_reason in (EndReason.UNKNOWN, EndReason.INTERRUPTED)
            if not (is_ambiguous and reason.status in TERMINAL_STATUSES):
                reason = trial.end_reason
            trials.append(trial._replace(end_reason=reason, origin=files.origin))
        return trials

    def read_inherited_trials(self) -> list[ExternalTrial]:
        """Return the inherited trials whose runs are found."""
        trials = []
        for parent in self._parents:
            parent.report_filter = self.report_filter
            trials += parent.read_trials(i for i in parent.trials if i in self.inherited_ids)
        return trials

    @cached_property
    def _saved_reasons(self) -> dict[str, EndReason]:
        return serialization.get_end_reasons(self.state) if self.state else {}

    @cached_property
    def _parents(self) -> list[ExperimentReader]:
        parents, missing_ids = [], set(self.inherited_ids)
        for filesystem, directory in self._iter_parent_locations():
            # A parent may be unreadable here; its trials then have only their saved scores.
            with contextlib.suppress(OSError, ValueError, ImportError, AttributeError):
                # One directory holds several parents if the runs had the same name.
                while missing_ids and (
                    path := RunFiles(filesystem, directory, missing_ids).snapshot_path
                ):
                    parents.append(ExperimentReader(path, filesystem))
                    missing_ids -= parents[-1].trials.keys()
        return parents

    def _iter_parent_locations(self) -> Iterator[tuple[pyarrow.fs.FileSystem, str]]:
        """Yield where a parent may be. Runs that were moved together precede the saved paths."""
        saved = serialization.get_parent_experiments(self.state) if self.state else {}
        filesystem, directory = self.files.filesystem, PurePosixPath(self.files.directory)
        for parent_directory, pickled_filesystem in saved.items():
            yield filesystem, str(directory.parent / PurePosixPath(parent_directory).name)
            with contextlib.suppress(Exception):  # a custom filesystem is user code
                yield pickle.loads(pickled_filesystem), parent_directory
        yield filesystem, str(directory)


def read_trial_list(trials: Sequence[Trial]) -> list[ExternalTrial]:
    """Convert Tune's trials, which may come from several experiments."""
    trials_by_directory = defaultdict(list)
    for trial in trials:
        trials_by_directory[trial.storage and trial.storage.experiment_fs_path].append(trial)
    converted = []
    for directory, members in trials_by_directory.items():
        storage = members[0].storage
        if not (storage and directory):
            converted += read_external_trials(members, members, {})
            continue
        files = RunFiles(storage.storage_filesystem, directory, (t.trial_id for t in members))
        for external in read_external_trials(members, members, files.repeat_groups, files):
            converted.append(external._replace(origin=files.origin))
    return converted


def _resolve_local_path(path: str) -> str:
    """Return the absolute path of an experiment directory or state file, or raise."""
    directory = Path(os.path.abspath(os.path.expanduser(path)))
    pattern = internals.EXPERIMENT_STATE_PATTERN
    if not directory.exists():
        raise FileNotFoundError(f"There is no experiment at {directory}.")
    if directory.match(pattern) or any(directory.glob(pattern)):
        return str(directory)
    message = f"{directory} is not a Tune experiment directory: it has no {pattern}."
    nearby_files = [*directory.parent.glob(pattern), *directory.glob(f"*/{pattern}")]
    if nearby_files:
        message += f" Did you mean {max(nearby_files, key=lambda file: file.name).parent}?"
    raise ValueError(message)
