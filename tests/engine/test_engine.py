"""Plans and tasks, with a workload that knows no physics."""

import math
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import gpuflow
from gpuflow.backends.cpu.backend import CPU
from gpuflow.engine.executors.placement import Placement
from gpuflow.engine.plan import Layout, Worker, chunk_shape, plan_tasks
from gpuflow.engine.request import Request
from gpuflow.engine.run import run
from gpuflow.engine.workload import Cost, Identity, Provenance, Workload
from gpuflow.outputs import Output
from gpuflow.report.progress import Reporter
from gpuflow.solution import Solution


class Numbering:
    def __init__(self, most=math.inf):
        self.most, self.batches, self.methods = most, [], {"numbering"}

    def compute(self, batch):
        if len(batch.points) > self.most:
            raise MemoryError
        self.batches.append(batch.points)
        status = np.ones(len(batch.points), np.uint8)
        return Solution.of({"number": batch.points.astype(float)}, status)

    def follow(self, lines, state):
        points = lines.points
        # Each stretch must follow on from the one before.
        assert (points[:, 0] // 15 == (0 if state is None else state // 15 + 1)).all()
        return self.compute(lines.flat()), points[:, -1]


def numbering(solver=None, core_seconds=1e-3, working_bytes=8, **fields):
    workload = Workload(
        name="numbering",
        summary="",
        sizes={"a": 7, "b": 5, "c": 3},
        outputs=(Output("number", {}, "float64", ""),),
        coordinates=(),
        solver=lambda backend: solver,
        cost=Cost(core_seconds, working_bytes),
        provenance=Provenance(Identity({}, {}), "{}"),
    )
    return replace(workload, **fields)


def numbers_from(workload, **chunks):
    finished = run(Request(workload, Placement("direct", "numpy"), None, chunks), Reporter(True))
    return finished.in_memory.dataset().number.values.ravel().tolist()


@pytest.mark.parametrize("seed", range(30))
def test_tasks_cover_every_point_once(seed):
    rng = np.random.default_rng(seed)
    sizes = {name: int(rng.integers(1, 14)) for name in "abcd"[: seed % 5]}
    whole = str(rng.choice(list(sizes))) if sizes and seed % 2 else None
    workload = numbering(sizes=sizes, line_axis=whole, core_seconds=10 ** rng.uniform(-4, 2))
    wanted = {name: int(rng.integers(1, 20)) for name in sizes if rng.random() < 0.3}
    layout = Layout(tuple(sizes), tuple(sizes.values()), chunk_shape(workload, wanted), whole)
    workers = [Worker(rng.choice(["numpy", "cupy"]), "", 1, 2**20)] * int(rng.integers(1, 4))
    plan = plan_tasks(workload, layout, workers)
    owner = np.full(workload.points, -1)
    for number, task in enumerate(plan.tasks()):
        points = np.concatenate([layout.points(chunk).ravel() for chunk in task])
        assert (owner[points] == -1).all()
        owner[points] = number
    assert set(owner) == set(range(plan.task_count))
    if whole:
        assert not np.diff(owner.reshape(layout.shape), axis=layout.names.index(whole)).any()


def test_a_task_does_not_end_with_a_small_batch():
    workload = numbering(sizes={"a": 4400}, core_seconds=0.1)
    worker = Worker("cupy", "", 2, 95 * workload.cost.working_bytes)
    plan = plan_tasks(workload, Layout(("a",), (4400,), (10,)), [worker])
    assert plan.chunks_per_task == 12 * 9


@pytest.mark.parametrize(("seconds", "tasks"), [(1e-3, 2), (1, 4)])
def test_a_brief_job_is_shared_out_but_not_cut_finer(seconds, tasks):
    workload = numbering(sizes={"a": 400}, core_seconds=seconds)
    plan = plan_tasks(workload, Layout(("a",), (400,), (10,)), [Worker("cupy", "", 2, 2**30)])
    assert plan.task_count == tasks


@pytest.mark.parametrize(("seconds", "entries"), [(1e-6, 1), (1e-6, 10_000), (5, 1)])
def test_chunks_stop_growing_with_the_sweep(seconds, entries):
    output = Output("x", {"entry": entries}, "float64", "")
    workload = numbering(sizes={"a": 10**5, "b": 10**5}, core_seconds=seconds, outputs=(output,))
    points = math.prod(chunk_shape(workload, {}))
    assert points * workload.bytes_per_point <= 4 * 2**20
    assert points * seconds <= 60


def test_a_task_is_named_by_its_indices():
    layout = Layout(("f", "amp"), (10, 6), (2, 3))
    assert layout.label(range(3, 4)) == "f[2:4] amp[3:6]"
    assert layout.label(range(2, 6)) == "f[2:6] amp[:]"


def test_batches_keep_to_the_memory_of_the_back_end():
    solver = Numbering()
    workload = numbering(solver, working_bytes=CPU.batch_bytes() // 4)
    assert numbers_from(workload, a=3) == list(range(105))
    assert max(map(len, solver.batches)) == 4


def test_a_batch_that_runs_out_of_memory_is_halved():
    assert numbers_from(numbering(Numbering(most=5))) == list(range(105))
    with pytest.raises(gpuflow.RunError, match="MemoryError"):
        numbers_from(numbering(Numbering(most=0)))


@pytest.mark.parametrize("batch", [1, 4, 13, 50, 1000])
def test_lines_along_a_whole_axis_are_computed_in_order(batch):
    solver = Numbering()
    workload = numbering(solver, line_axis="a", working_bytes=CPU.batch_bytes() // batch)
    assert numbers_from(workload, a=2, b=2, c=3) == list(range(105))
    assert max(points.size for points in solver.batches) <= batch


def test_memory_does_not_grow_with_the_sweep():
    def peak(count):
        workflow = {
            "workflow": "floquet",
            "sweep": {"g": {"start": 0, "stop": 1, "num": count}},
            "steps": [{"kick": "g*jx(4)"}, {"kick": "jz(4)^2"}],
            "chunks": {"g": 2000},
        }
        tracemalloc.start()
        gpuflow.sweep(
            workflow, output=f"{count}.zarr", cluster="direct", backend="numpy", quiet=True
        )
        _, highest = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return highest

    peak(1)  # imports
    assert peak(40_000) <= 1.2 * peak(4000)
