import os
import threading

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import pmjoint as pj
from pmjoint import parallel

PATIENCE = 30  # seconds; only a failing test waits so long


@pytest.mark.parametrize("cores", [1, 3])
def test_results_come_in_the_items_order(cores):
    with parallel.using(cores):
        assert parallel.each(str, iter(range(20))) == [str(item) for item in range(20)]
        assert parallel.each(str, []) == []


def test_the_order_holds_when_a_later_item_ends_first():
    second_is_done = threading.Event()

    def work(item):
        if item == "first":
            assert second_is_done.wait(PATIENCE)
        second_is_done.set()
        return item

    with parallel.using(2):
        assert parallel.each(work, ["first", "second"]) == ["first", "second"]


@pytest.mark.parametrize("cores", [1, 3])
def test_the_first_error_is_raised_and_no_thread_is_left(cores):
    def work(item):
        if item >= 4:
            raise ValueError(f"item {item}")

    before = set(threading.enumerate())
    with parallel.using(cores):
        with pytest.raises(ValueError, match="item 4"):
            parallel.each(work, range(9))
        assert parallel.n_cores() == cores
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(("n_items", "left"), [(1, 6), (2, 3), (4, 1), (9, 1)])
def test_inner_calls_share_the_cores_that_are_left(n_items, left):
    with parallel.using(6), parallel.using(None):
        assert parallel.each(lambda _: parallel.n_cores(), range(n_items)) == [left] * n_items


def test_threads_keep_the_callers_floating_point_settings():
    with parallel.using(2), np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        parallel.each(np.log, [1.0, 0.0])


@pytest.mark.parametrize("cores", [0, -1, 1.5, True, "2"])
def test_cores_must_be_a_count(cores):
    with pytest.raises(pj.SpecError, match="cores must be a whole number"), parallel.using(cores):
        pass


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="the system has no affinity")
def test_the_default_respects_the_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert parallel.n_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)


def test_blas_has_one_thread_inside_and_its_own_number_after():
    def blas_threads(_=None):
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    with threadpool_limits(2, "blas"):
        before = blas_threads()
        assert all(threads <= {1} for threads in parallel.each(blas_threads, range(2)))
        assert blas_threads() == before


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")


@pytest.fixture
def every_step_is_long(monkeypatch):
    monkeypatch.setattr(parallel, "_QUIET_SECONDS", 0)


@pytest.mark.parametrize("cores", [1, 2])
def test_only_the_outermost_long_step_shows_a_bar(terminal, every_step_is_long, capsys, cores):
    with parallel.using(cores):
        sums = parallel.each(lambda n: sum(parallel.each(abs, range(n), "Inner")), [3, 4], "Outer")
    shown = capsys.readouterr()
    assert sums == [3, 6]
    assert "Outer" in shown.err
    assert "Inner" not in shown.err
    assert not shown.out


def test_a_short_step_shows_no_bar(terminal, monkeypatch, capsys):
    monkeypatch.setattr(parallel, "_QUIET_SECONDS", PATIENCE)
    parallel.each(abs, range(3), "Step")
    assert not capsys.readouterr().err


def test_a_bar_that_is_turned_off_stays_off(terminal, every_step_is_long, capsys):
    with parallel.using(None, progressbar=False), parallel.using(2):
        parallel.each(abs, range(3), "Step")
    assert not capsys.readouterr().err


def test_a_log_file_gets_no_bar(every_step_is_long, monkeypatch, capsys):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    assert parallel.each(abs, range(3), "Step") == [0, 1, 2]
    assert not capsys.readouterr().err


def test_memory_limits_the_cores_but_leaves_one():
    with parallel.using(16):
        counts = [parallel.affordable(parallel._MOST_NUMBERS // share) for share in (100, 5)]
        assert counts == [16, 5]
        assert parallel.affordable(3 * parallel._MOST_NUMBERS) == 1


def test_streams_differ_from_each_other_and_follow_the_generators_state():
    rng = np.random.default_rng(1)
    first, later = ([stream.random() for stream in parallel.streams(rng, 3)] for _ in range(2))
    assert len({*first, *later}) == 6
    assert first[0] == np.random.default_rng(1).random()
    assert first == [stream.random() for stream in parallel.streams(np.random.default_rng(1), 3)]
    assert parallel.streams(rng, 0) == []
