"""Rewrite Tune's pickles of a 0.2.0 experiment so that this version can restore it.

Version 0.2.0 pickled the hook classes with their whole object graph, under module paths that no
longer exist. Those objects are loaded as placeholders, and each hook is initialised again from
the constructor arguments that they hold. The trials come from the searcher's state file.
"""

from __future__ import annotations

import io
import pickle
import re
import tempfile
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, ClassVar

import pyarrow.fs
from ray import cloudpickle

BACKUP_DIRECTORY = "before-migration"
_PICKLE_PATTERNS = ("tuner.pkl", "search_gen_state-*.json", "callback-states-*.pkl")
_SNAPSHOT_PATTERN = "experiment_state-*.json"
_STATE_PATTERN = "searcher-state-*.pkl"
# Tune's JSON snapshot embeds objects, such as the stopper, as hex-encoded pickles.
_EMBEDDED_PICKLE = re.compile(rb'(?<="value": ")80(?:[0-9a-f]{2})+(?=")')


class _LegacyType(type):
    def __getattr__(cls, name: str) -> Any:
        # Python 3.11 pickles an enum member as getattr(cls, name).
        if name.startswith("_"):
            raise AttributeError(name)
        return cls(name)


class _LegacyObject(metaclass=_LegacyType):
    """Placeholder for an internal 0.2.0 object: holds its attributes and constructor arguments."""

    __slots__ = ("__dict__", "arguments")
    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any) -> _LegacyObject:
        instance = super().__new__(cls)
        instance.arguments = arguments
        return instance


# The attributes of each hook class in 0.2.0. Any other attribute belongs to a user's subclass.
# KendoLogger pickled no internal object, and loads its 0.2.0 state itself.
_LEGACY_ATTRIBUTES = {
    "KendoSearch": (
        "_metric _mode _settings dispatcher _space _first_points _past _tables _related "
        "_unused_rows _study _stop _takes_any_space _tune_fills_placeholders _watched "
        "_is_superseded _restore_error _identity _preview"
    ),
    "ParetoScheduler": (
        "_given _goals _milestones _max_t _reduction_factor _brackets _stop_last_trials "
        "_from_tune _rungs _study _metric"
    ),
}


def _find_hook_class(instance: Any) -> Any:
    """Return KendoSearch or ParetoScheduler if `instance` derives from it, else None."""
    for base in type(instance).__mro__:
        if base.__name__ in _LEGACY_ATTRIBUTES and base.__module__.startswith("kendo_tune."):
            return base
    return None


def _get_scheduler_arguments(state: dict[str, Any]) -> dict[str, Any]:
    names = ("max_t", "reduction_factor", "brackets", "stop_last_trials")
    arguments = {name: state[f"_{name}"] for name in names}
    return state["_given"] | arguments | {"grace_period": state["_milestones"][0]}


def _get_searcher_arguments(state: dict[str, Any]) -> dict[str, Any]:
    """Return KendoSearch's arguments, except the trials and points that the state file holds."""
    arguments = dict(vars(state["_settings"]))
    objectives = arguments.pop("goals")
    arguments["metric"] = list(objectives.metrics) or None
    arguments["mode"] = list(objectives.modes) or None
    for name in ("outcome_constraints", "scope", "time_attr", "cost"):
        arguments[name] = getattr(objectives, name, None)
    arguments["dispatch"], arguments["gpu_share"] = state["dispatcher"].arguments
    # After from_experiment without a space, param_space replaced the pickled space.
    space = state["_space"]
    if space is not None and not state["_takes_any_space"]:
        arguments["space"] = space.plain or space.domains
    return arguments


class _LegacyUnpickler(pickle._Unpickler):
    """Loads a 0.2.0 pickle. Only the pure-Python unpickler lets a subclass intercept BUILD."""

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    _default_load_build = dispatch[pickle.BUILD[0]]
    stack: list[Any]

    def __init__(self, content: bytes) -> None:
        super().__init__(io.BytesIO(content))
        self.is_upgraded = False
        self.searchers: list[Any] = []

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] != "kendo_tune":
            return super().find_class(module, name)
        try:
            public_object = super().find_class("kendo_tune", name)
        except AttributeError:
            return _LegacyType(f"{module}.{name}", (_LegacyObject,), {})
        if public_object.__module__ != module:
            self.is_upgraded = True
        return public_object

    def _load_build(self) -> None:
        instance, state = self.stack[-2:]
        hook_class = _find_hook_class(instance)
        if hook_class is None or "_study" not in state:  # Only 0.2.0's state has this key.
            self._default_load_build()
            return
        self.stack.pop()
        if hook_class.__name__ == "KendoSearch":
            hook_class.__init__(instance, **_get_searcher_arguments(state))
            self.searchers.append(instance)
        else:
            hook_class.__init__(instance, **_get_scheduler_arguments(state))
        subclass_attributes = state.keys() - _LEGACY_ATTRIBUTES[hook_class.__name__].split()
        vars(instance).update({name: state[name] for name in subclass_attributes})
        self.is_upgraded = True

    dispatch[pickle.BUILD[0]] = _load_build


class _StrictPickler(cloudpickle.CloudPickler):
    def persistent_id(self, value: Any) -> None:
        value_type = value if isinstance(value, type) else type(value)
        if isinstance(value_type, _LegacyType):
            raise pickle.PicklingError(f"a user object refers to internal {value_type.__name__}")


def _upgrade_pickle(content: bytes, state_path: Path, *, restore_searchers: bool) -> bytes:
    """Return the pickle in the current format; unchanged if it holds no 0.2.0 object."""
    if b"kendo_tune" not in content:
        return content
    unpickler = _LegacyUnpickler(content)
    value = unpickler.load()
    if not unpickler.is_upgraded:
        return content
    if unpickler.searchers and not state_path.exists():
        raise FileNotFoundError(f"the experiment has no {_STATE_PATTERN} to resume from")
    if restore_searchers:
        for searcher in unpickler.searchers:
            searcher.restore(state_path)
    output = io.BytesIO()
    _StrictPickler(output).dump(value)
    return output.getvalue()


def _upgrade_file(name: str, content: bytes, state_path: Path) -> bytes:
    # Tune restores the searcher in tuner.pkl itself, but not a copy that a stopper holds.
    if not fnmatch(name, _SNAPSHOT_PATTERN):
        return _upgrade_pickle(content, state_path, restore_searchers=name != "tuner.pkl")

    def upgrade_match(match: re.Match[bytes]) -> bytes:
        embedded = bytes.fromhex(match[0].decode())
        return _upgrade_pickle(embedded, state_path, restore_searchers=True).hex().encode()

    return _EMBEDDED_PICKLE.sub(upgrade_match, content)


def migrate_experiment(path: str) -> list[str]:
    """Migrate the stopped experiment at a path or URI, and return the rewritten files' names.

    The originals are copied to `BACKUP_DIRECTORY`. Nothing is written unless every file converts.
    """
    uri = path if "://" in path else Path(path).expanduser().absolute().as_uri()
    filesystem, directory = pyarrow.fs.FileSystem.from_uri(uri)
    directory = directory.rstrip("/")
    entries = filesystem.get_file_info(pyarrow.fs.FileSelector(directory, allow_not_found=True))

    def list_files(*patterns: str) -> list[str]:
        names = sorted(entry.base_name for entry in entries)
        return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]

    def read_file(name: str) -> bytes:
        with filesystem.open_input_stream(f"{directory}/{name}") as stream:
            return stream.readall()

    def write_atomically(name: str, content: bytes) -> None:
        with filesystem.open_output_stream(f"{directory}/.migration.tmp") as stream:
            stream.write(content)
        filesystem.move(f"{directory}/.migration.tmp", f"{directory}/{name}")

    if not list_files("tuner.pkl", _SNAPSHOT_PATTERN):
        raise FileNotFoundError(
            f"{path} is not a Tune experiment directory: it has no {_SNAPSHOT_PATTERN}."
        )
    changes = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        state_path = Path(temporary_directory, "searcher-state")
        if state_names := list_files(_STATE_PATTERN):
            state_path.write_bytes(read_file(state_names[-1]))  # The names sort by date.
        for name in list_files(*_PICKLE_PATTERNS, _SNAPSHOT_PATTERN):
            original = read_file(name)
            try:
                upgraded = _upgrade_file(name, original, state_path)
            except Exception as error:  # Unpickling runs user code, which can raise anything.
                hint = " Add its module to PYTHONPATH." if isinstance(error, ImportError) else ""
                raise ValueError(
                    f"Cannot migrate {directory}/{name}: {error!r}.{hint} No file was changed."
                ) from error
            if upgraded != original:
                changes[name] = original, upgraded
    for name, (original, upgraded) in changes.items():
        filesystem.create_dir(f"{directory}/{BACKUP_DIRECTORY}")
        write_atomically(f"{BACKUP_DIRECTORY}/{name}", original)
        write_atomically(name, upgraded)
    return list(changes)
