"""The pickled state of KendoLogger."""

import pickle
import threading

import pytest

from kendo_tune import KendoLogger
from kendo_tune.study.state_file import StateError


class NamedLogger(KendoLogger):
    def __init__(self, name):
        super().__init__()
        self.name = name


def test_pickle_keeps_interval_and_reference_but_not_the_writer():
    callback = KendoLogger(interval=5)
    callback.set_state({"reference": [1.0, 2.0]})
    callback._writer = threading.Lock()  # like a SummaryWriter, it cannot be pickled
    assert pickle.loads(pickle.dumps(callback)).__getstate__() == {
        "version": 1,
        "interval": 5,
        "reference": [1.0, 2.0],
        "subclass_attributes": {},
    }


def test_pickle_keeps_attributes_of_a_subclass():
    assert pickle.loads(pickle.dumps(NamedLogger("a"))).name == "a"


def test_unversioned_state_of_release_0_2_0_loads():
    callback = KendoLogger.__new__(KendoLogger)
    callback.__setstate__({"_interval": 5, "_reference": None, "_search": None, "_writer": None})
    assert vars(callback) == vars(KendoLogger(interval=5))


def test_state_of_a_newer_version_is_rejected():
    callback = KendoLogger()
    with pytest.raises(StateError, match="KendoLogger"):
        callback.__setstate__(callback.__getstate__() | {"version": 2})
