"""The torch context, the local executor and the background cache."""

import copy

import pytest
import torch

from kendo_tune.execution import BackgroundCache, Job, LocalExecutor, isolate_torch


class DeferredExecutor(LocalExecutor):
    """Accepts every batch, and reports it as done once `is_done` is set."""

    is_done = False

    def submit_jobs(self, kind, jobs):
        return jobs

    def is_batch_done(self, batch):
        return self.is_done

    def collect_batch(self, batch):
        return self.run_locally("job", batch)


def add_numbers(first, second, *, device):
    return first + second


def make_jobs(offset):
    return {"a": Job(add_numbers, offset, (1,)), "b": Job(add_numbers, offset, (2,))}


def test_isolate_torch_restores_the_callers_settings():
    torch.set_num_threads(2)
    try:
        with torch.inference_mode():
            with isolate_torch():
                assert torch.get_num_threads() == 1
                assert not torch.is_inference_mode_enabled()
                assert not torch.is_grad_enabled()
            assert torch.is_inference_mode_enabled()
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


def test_local_executor_runs_jobs_only_synchronously():
    cache = BackgroundCache(LocalExecutor(), "job")
    assert not cache.submit_jobs(make_jobs(10), 1)
    assert not cache.collect_results(force=True)
    cache.run_jobs(make_jobs(10), 1, local=False)
    assert (cache.values, cache.version) == ({"a": 11, "b": 12}, 1)


@pytest.mark.parametrize("force", [False, True])
def test_cache_updates_when_the_batch_is_done_or_forced(force):
    executor = DeferredExecutor()
    cache = BackgroundCache(executor, "job")
    assert cache.submit_jobs(make_jobs(10), 3)
    assert not cache.collect_results()
    assert (cache.values, cache.is_running) == ({}, True)
    executor.is_done = not force
    assert cache.collect_results(force=force)
    assert (cache.values, cache.version, cache.is_running) == ({"a": 11, "b": 12}, 3, False)


def test_cache_drops_a_batch_older_than_its_values():
    cache = BackgroundCache(DeferredExecutor(), "job")
    cache.submit_jobs(make_jobs(10), 1)
    cache.run_jobs(make_jobs(20), 2, local=True)
    assert not cache.collect_results(force=True)
    assert (cache.values, cache.version, cache.is_running) == ({"a": 21, "b": 22}, 2, False)


def test_copied_cache_keeps_its_values_and_has_no_pending_batch():
    cache = BackgroundCache(DeferredExecutor(), "job")
    cache.run_jobs(make_jobs(10), 1, local=True)
    cache.submit_jobs(make_jobs(20), 2)
    copied = copy.deepcopy(cache)
    assert copied.values == cache.values
    assert (cache.is_running, copied.is_running) == (True, False)
