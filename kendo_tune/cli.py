"""The `kendo-tune` command. Subcommands import the package lazily, to keep --help fast."""

from __future__ import annotations

import argparse
import contextlib
import gc
import math
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

_PICKLE_WARNING = "Experiment directories contain pickles: use only directories that you trust."


def _write_report(options: argparse.Namespace) -> str:
    # Importing and loading create millions of objects that stay alive. Collections, including the
    # one at exit, would only scan them.
    gc.disable()
    try:
        from kendo_tune.report.report import Report, require_report_extra

        require_report_extra()
        arguments = options.experiment, options.metric, options.mode, options.scope
        build_report = partial(Report, *arguments)
        if not options.watch:
            return str(build_report().save(options.output))
    finally:
        gc.freeze()
        gc.enable()
    from kendo_tune.report.watch import watch_experiment

    with contextlib.suppress(KeyboardInterrupt):
        updates = watch_experiment(
            options.experiment, build_report, options.output, options.interval
        )
        for count, output_path in enumerate(filter(None, updates)):
            if count == 0:
                print(output_path, flush=True)
                print("The open page follows the run. Press Ctrl-C to stop.", file=sys.stderr)
    return "Stopped watching."


def _run_migration(options: argparse.Namespace) -> str:
    from kendo_tune.ray_adapter.migration import BACKUP_DIRECTORY, migrate_experiment

    # The pickles may refer to modules beside the user's script, such as one with a callback.
    sys.path.append(str(Path.cwd()))
    file_names = migrate_experiment(options.experiment)
    if not file_names:
        return f"{options.experiment} needs no migration."
    return f"Migrated {', '.join(file_names)}; the originals are in {BACKUP_DIRECTORY}/."


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="kendo-tune")
    commands = parser.add_subparsers(dest="command", required=True)
    report = commands.add_parser(
        "report",
        help="write an HTML report of a Tune experiment",
        description=f"Write an HTML report of a finished or running experiment. {_PICKLE_WARNING}",
    )
    migrate = commands.add_parser(
        "migrate",
        help="prepare an experiment from version 0.2.0 for Tuner.restore",
        description="Rewrite Tune's pickles in a stopped experiment from version 0.2.0, and keep "
        f"the originals. {_PICKLE_WARNING}",
    )
    for command, handler in ((report, _write_report), (migrate, _run_migration)):
        command.add_argument("experiment", metavar="EXPERIMENT_DIR", help="path or storage URI")
        command.set_defaults(handler=handler)
    report.add_argument("-o", "--output", type=Path, default=Path(), help="file or directory")
    report.add_argument("--metric", action="append", help="default: the experiment's; repeatable")
    report.add_argument("--mode", action="append", choices=["min", "max"], help="one per metric")
    report.add_argument("--scope", help="how a trial's reports are aggregated, such as last")
    report.add_argument("--watch", action="store_true", help="keep the file current until Ctrl-C")
    report.add_argument("--interval", type=float, default=5, help="seconds between --watch checks")

    options = parser.parse_args(arguments)
    if options.command == "report":
        output_directory = options.output.expanduser().parent
        if not output_directory.is_dir():
            report.error(f"output directory {output_directory} does not exist")
        if not 0 < options.interval < math.inf:
            report.error(f"--interval must be a positive number; got {options.interval}")
    try:
        print(options.handler(options))
    except (ImportError, OSError, ValueError) as error:
        parser.exit(1, f"kendo-tune: {error}\n")
