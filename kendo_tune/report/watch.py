"""Rewrite a report's file whenever its experiment changes."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow.fs

from kendo_tune.report.report import Report

logger = logging.getLogger(__name__)

_STARTUP_TIMEOUT_S = 60  # since the last change, for an experiment to become readable
_MAX_POLL_INTERVAL_S = 5  # of the open page

_FileVersions = dict[str, tuple[int, int]]  # modification time in ns and size, by path


def watch_experiment(
    experiment: str, build_report: Callable[[], Report], output: Path, interval: float
) -> Iterator[Path | None]:
    """Check the experiment every `interval` seconds; yield the path written, or else None.

    Tune's files may be incomplete at any time, so an error keeps the previous page. It is raised
    only if no page has been written and the experiment is not changing.
    """
    versions: _FileVersions | None = None
    output_path, last_error = None, ""
    while True:
        start_time, written_path = time.monotonic(), None
        current: _FileVersions = {}
        try:
            current = _list_file_versions(experiment, output_path or output)
            if current != versions:
                report = build_report()
                output_path = report.get_output_path(output)
                _replace_file(output_path, report.html(min(interval, _MAX_POLL_INTERVAL_S)))
                versions, written_path, last_error = current, output_path, ""
        except (OSError, ValueError) as error:
            last_change = max((mtime for mtime, _ in current.values()), default=0) / 1e9
            if versions is None and time.time() - last_change > _STARTUP_TIMEOUT_S:
                raise
            if str(error) != last_error:
                logger.warning("The report was not updated, and will be retried: %s", error)
            last_error = str(error)
        duration = time.monotonic() - start_time
        yield written_path
        time.sleep(max(interval, duration))  # leaves at least half of a core to the trials


def _list_file_versions(experiment: str, output: Path) -> _FileVersions:
    """List the experiment's own files and its trials' logs, without visiting checkpoints."""
    uri = experiment if "://" in experiment else os.path.abspath(os.path.expanduser(experiment))
    filesystem, directory = pyarrow.fs.FileSystem.from_uri(uri)
    if filesystem.get_file_info(directory).is_file:  # a snapshot
        directory = directory.rpartition("/")[0]
    entries = filesystem.get_file_info(pyarrow.fs.FileSelector(directory, allow_not_found=True))
    logs = filesystem.get_file_info([f"{e.path}/result.json" for e in entries if not e.is_file])
    return {
        file.path: (file.mtime_ns or 0, file.size)
        for file in [*entries, *logs]
        if file.is_file and file.base_name != output.name and file.extension != "html"
    }


def _replace_file(path: Path, text: str) -> None:
    """Write atomically, so that the browser never loads half a page."""
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise ValueError(f"--watch needs a regular output file; got {path}.")
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        temporary_path.write_text(text, "utf-8", "replace")
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
