"""GPUs that fail, and tasks whose workers die."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import xarray as xr
from commands import (
    ANY_PORT,
    QUBIT,
    assert_as_direct,
    dask_cluster,
    line_starting,
    start,
    status_of,
    sweep,
    with_fault,
    write,
)
from distributed import Client

import gpuflow
from gpuflow.engine.executors.recovery import Attempt, Recovery
from gpuflow.engine.plan import Layout
from gpuflow.engine.tasks.device_faults import DeviceLostError
from gpuflow.engine.workload import Batch
from gpuflow.errors import RunError
from gpuflow.solution import Solution

LAYOUT = Layout(("x",), (40 * 2000,), (2000,))


def simulated(is_at_fault, slots=("a", "b"), layout=LAYOUT, chunks_each=4):
    """Runs the policy against pretend workers. Gives the points lost, the faults, and the warnings."""
    warnings, lost, faults = [], set(), 0
    observer = SimpleNamespace(note=len, detail=len, warn=warnings.append)
    recovery = Recovery(layout, lambda chunks: 0, observer)
    starts = range(0, layout.chunk_count, chunks_each)
    fresh, turn = [Attempt(range(k, k + chunks_each)) for k in starts], 0
    while (attempt := recovery.next_attempt()) or (fresh and (attempt := fresh.pop(0))):
        left = [x for x in slots if x not in recovery.given_up]
        left = [x for x in left if not attempt.losses or x not in recovery.faulty_slots] or left
        slot = left[(turn := turn + 1) % len(left)]
        points = np.concatenate([layout.points(k).ravel() for k in attempt.chunks])

        def compute(batch, slot=slot):
            if is_at_fault(slot, batch.points):
                error = DeviceLostError("an illegal address")
                error.points, error.slot, error.gpu = batch.points, slot, f"GPU {slot}"
                raise error
            return Solution.of({}, np.ones(len(batch.points), np.uint8))

        recovery.ended(attempt)
        try:
            every = Batch(points, {})
            done = attempt.search.computed(every, compute, ()) if attempt.search else compute(every)
        except DeviceLostError as error:
            faults += 1
            lost |= set(points) if recovery.after_fault(attempt, error, len(slots)) else set()
        else:
            lost |= set(points[done.status == 0])
            recovery.succeeded_on(slot)
    return lost, faults, warnings


@pytest.mark.parametrize("slots", [("a",), ("a", "b")])
@pytest.mark.parametrize("culprits", [{0}, {12345}, {12345, 12346, 79999}])
def test_a_point_that_breaks_the_gpu_costs_only_itself(culprits, slots):
    lost, faults, warnings = simulated(lambda slot, points: culprits & set(points), slots)
    assert (lost, warnings) == (culprits, [])
    assert faults <= 6 * len(culprits)  # twice whole, once alone, then 2000, 63 and 2 points


@pytest.mark.parametrize("bad", ["a", "ab"])
def test_gpus_that_keep_failing_are_given_up_and_lose_nothing(bad):
    lost, _, warnings = simulated(lambda slot, points: slot in bad, "abc", chunks_each=1)
    assert (lost, sorted(text[:5] for text in warnings)) == (set(), [f"GPU {x}" for x in bad])


def test_a_kernel_that_fails_everywhere_ends_the_run():
    with pytest.raises(RunError, match="GPU a and GPU b failed 4 tasks in a row"):
        simulated(lambda slot, points: True, chunks_each=1)


def test_a_tracked_line_is_lost_whole_but_alone():
    layout = Layout(("y", "x"), (8, 10), (1, 5), "x")
    assert simulated(lambda slot, points: 33 in points, layout=layout)[0] == set(range(30, 40))


def test_deaths_count_against_a_task_only_without_progress():
    stored = iter([1, 2, 3, 3, 3])
    layout = Layout(("x",), (10,), (1,), "x")
    recovery, attempt = Recovery(layout, lambda chunks: next(stored), None), Attempt(range(10))
    failures = []
    while attempt is not None:
        recovery.ended(attempt)
        failures.append(recovery.after_deaths(attempt, OSError("killed"), threads=1))
        attempt = recovery.next_attempt()
    assert [x and x.cause for x in failures] == [None] * 4 + ["OSError: killed"]


def test_the_direct_loop_stops_at_a_sticky_error():
    calls = []

    @gpuflow.workload(outputs={"y": ()}, version="1")
    def sticky(x):
        calls.append(x.max())
        if x.max() > 0:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return {"y": x}

    keys = {"workflow": sticky, "sweep": {"x": range(500)}, "chunks": {"x": 1}}
    with pytest.raises(RunError, match=r"the GPU failed .* only a new process can use it"):
        gpuflow.sweep(keys, cluster="direct", backend="numpy", quiet=True)
    assert np.count_nonzero(calls) == 1


def test_a_failure_keeps_its_traceback(monkeypatch):
    def broken_solver(self, batch):
        raise ArithmeticError("scripted")

    monkeypatch.setattr("gpuflow.engine.tasks.solving.SharedSolver.compute", broken_solver)
    brief, verbose = sweep(QUBIT).output, sweep(QUBIT, "-v").output
    assert ("broken_solver" in brief, "With -v" in brief) == (False, True)
    assert verbose.count("in broken_solver") == 1
    assert (status_of()["state"], "scripted" in status_of()["error"]) == ("failed", True)
    with pytest.raises(RunError) as raised:
        gpuflow.sweep("case.yaml", cluster="direct", backend="numpy", quiet=True)
    assert "in broken_solver" in raised.value.__notes__[0]


@pytest.mark.slow
def test_a_broken_gpu_beside_a_healthy_one():
    text = QUBIT.replace("num: 7", "num: 400").replace("{bias: 3, A: 2}", "{bias: 1, A: 1}")
    with dask_cluster() as (address, add_worker), Client(address, set_as_default=False) as client:
        broken = add_worker("nannied", FAULT="has a broken GPU")
        add_worker(FAULT="waits for a verdict")
        client.wait_for_workers(2)
        with start("sweep", write(text), "--cluster", "elsewhere/../scheduler.json", "-v") as run:
            warning = line_starting(run, "Warning")
            broken.wait(60)
            Path("verdict").touch()
            said = run.stdout.read()
    assert run.returncode == 0, said
    assert warning.startswith("GPU 0 on ")
    assert "failed 4 tasks in a row (RuntimeError: cudaErrorECC" in warning
    assert_as_direct(text, xr.open_zarr("case.zarr", chunks=None))


@pytest.mark.slow
def test_a_tracked_line_outlasts_its_workers(monkeypatch):
    """Each worker stores two chunks of the only line, and Dask gives the task up at every death."""
    monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES", "0")
    text = QUBIT.replace("num: 7", "num: 1").replace("num: 5", "num: 28") + "track: A\n"
    text = text.replace("A: 2}", "A: 4}")
    environment = os.environ | with_fault("dies in every third batch")
    options = ("--cluster", "cpu", "--workers", "1", "-v", *ANY_PORT)
    with start("sweep", write(text), *options, env=environment) as run:
        said = run.stdout.read()
    assert (run.returncode, said.count(" is lost"), said.count(" has joined")) == (0, 3, 4), said
    assert "28 points in" in said
    assert_as_direct(text, xr.open_zarr("case.zarr"))


# On a GPU it really writes to a wild address. On a CPU it only says that it has.
WILD = """
import gpuflow

@gpuflow.workload(outputs={"y": ()})
def wild(x, xp):
    if xp.__name__ == "cupy":
        code = "y = 2 * x; if (x == 77) *(volatile double*)8 = x;"
        return {"y": xp.ElementwiseKernel("float64 x", "float64 y", code, "wild")(x.astype(float))}
    if (x == 77).any():
        raise RuntimeError("cudaErrorIllegalAddress: an illegal memory access was encountered")
    return {"y": 2.0 * x}
"""


def assert_only_the_wild_point_is_lost(*options):
    text = "workflow: wild\nsweep: {x: range(200)}\nchunks: {x: 10}\n"
    with start("sweep", write(text), "--plugin", write(WILD, "wild.py"), *options) as run:
        said = run.stdout.read()
    assert (run.returncode, "1 of 200 points were not computed" in said) == (1, True), said
    assert "wild failed at x = 77" in said
    assert "illegal memory access" in said
    result = xr.open_zarr("case.zarr", chunks=None).drop_sel(x=77)
    assert (result.status == 1).all()
    np.testing.assert_array_equal(result.y, 2 * result.x)


@pytest.mark.slow
def test_a_wild_point_on_a_cluster(monkeypatch):
    # Dask would close a nanny for good whose worker is away so long after one of its losses.
    monkeypatch.setenv("DASK_DISTRIBUTED__DEPLOY__LOST_WORKER_TIMEOUT", "1ms")
    assert_only_the_wild_point_is_lost("--cluster", "cpu", "--workers", "2", *ANY_PORT)


@pytest.mark.gpu
def test_a_real_illegal_memory_access_with_two_workers_on_one_gpu():
    with dask_cluster() as (address, add_worker), Client(address, set_as_default=False) as client:
        add_worker("cuda", "--nthreads", "2")
        add_worker("cuda", "--nthreads", "2")
        client.wait_for_workers(2, timeout=60)
        assert_only_the_wild_point_is_lost("--cluster", address)
        client.wait_for_workers(2, timeout=60)


@pytest.mark.gpu
def test_a_real_illegal_memory_access_in_a_cuda_cluster():
    assert_only_the_wild_point_is_lost("--cluster", "cuda", *ANY_PORT)
