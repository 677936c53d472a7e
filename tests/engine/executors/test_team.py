"""Workers divide the work that they all need, and do alone what they cannot get."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import xarray
from distributed import Client

import gpuflow
from gpuflow.engine.executors import team
from gpuflow.engine.executors.team import Dealer, Teammate, answer_teammates
from gpuflow.errors import RunError


@pytest.fixture
def client():
    addresses = {"dashboard_address": "127.0.0.1:0", "host": "127.0.0.1", "protocol": "tcp"}
    with Client(processes=False, n_workers=2, threads_per_worker=1, **addresses) as own:
        yield own


@pytest.fixture
def cancelled():
    return threading.Event()


@pytest.fixture
def pair(client, cancelled):
    def require_wanted():
        if cancelled.is_set():
            raise RunError("cancelled")

    client.register_plugin(Dealer("run", client.id))
    mates = [Teammate(worker, "run", require_wanted) for worker in client.cluster.workers.values()]
    for worker, mate in zip(client.cluster.workers.values(), mates, strict=True):
        answer_teammates(worker, {"run": mate}.get)
    return mates


def signed(name, count=4):
    return [partial(str.format, "{} by {}", number, name) for number in range(count)]


def test_a_worker_that_comes_late_computes_nothing(pair):
    first, second = pair
    assert first.results("key", signed("first")) == second.results("key", signed("second"))
    assert second.results("another", signed("second", 1)) == ["0 by second"]


@pytest.mark.parametrize("fate", ["finishes", "fails", "dies", "is cancelled"])
def test_a_piece_under_way_is_waited_for_only_while_it_can_come(
    client, pair, cancelled, fate, monkeypatch
):
    monkeypatch.setattr(team, "_ANSWER_SECONDS", 3)
    (first, second), (begun, overtaken, released) = pair, (threading.Event() for _ in range(3))

    def slow():
        begun.set()
        released.wait()
        if fate == "fails":
            raise MemoryError
        return "0 by first"

    def last():
        overtaken.set()
        return "1 by second"

    with ThreadPoolExecutor(2) as threads:
        try:
            threads.submit(first.results, "key", [slow, *signed("first", 2)[1:]])
            begun.wait()
            waiting = threads.submit(second.results, "key", [signed("second")[0], last])
            overtaken.wait()
            if fate == "dies":
                client.sync(client.cluster.workers[0].close)
            elif fate == "is cancelled":
                cancelled.set()
            else:
                released.set()
            outcome = waiting.exception(60) or waiting.result()
        finally:
            released.set()
    if fate == "is cancelled":
        assert isinstance(outcome, RunError)
    else:
        assert outcome == ["0 by first" if fate == "finishes" else "0 by second", "1 by second"]


def test_results_that_were_dropped_are_computed_again(pair, monkeypatch):
    monkeypatch.setattr(team, "_KEPT_BYTES", 0)
    first, second = pair
    first.results("key", signed("first"))
    assert second.results("key", signed("second")) == [f"{k} by second" for k in range(4)]


def test_with_no_dealer_a_worker_does_all_alone(client, pair):
    client.unregister_scheduler_plugin(team.dealer_of("run"))
    assert pair[0].results("key", signed("first", 2)) == ["0 by first", "1 by first"]


def test_each_node_of_an_interpolation_is_stepped_once(client, monkeypatch):
    monkeypatch.setattr("gpuflow.dynamics.interpolation.costs._CALLS_IN_A_PIECE", 0.2)
    axis = {"start": 0.1, "stop": 0.5, "num": 150}
    workflow = {
        "workflow": "floquet",
        "parameters": {"omega": "3 + a"},
        "sweep": {"a": axis, "x": axis},
        "hamiltonian": "jz(1) + 0.3*jz(1)^2 + x*cos(omega*t)*jx(1)",
    }
    plugins = set(client.cluster.scheduler.plugins)
    shared = gpuflow.sweep(workflow, client=client, backend="numpy", quiet=True)
    direct = gpuflow.sweep(workflow, cluster="direct", backend="numpy", quiet=True)
    assert all(x.state.executed_count for x in client.cluster.workers.values())
    assert "interpolated" in direct.solvers[0]
    assert shared.solvers[0] == direct.solvers[0]
    xarray.testing.assert_allclose(shared, direct, rtol=0, atol=1e-13)
    assert set(client.cluster.scheduler.plugins) == plugins
