"""Checking and planning a run. What can be refused is refused before anything is written."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from gpuflow.backends.choice import may_use_gpu, missing_for, open_backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.backends.cpu.cores import cpu_cores, host_memory_bytes
from gpuflow.backends.cuda.devices import Gpu, visible_gpus
from gpuflow.engine import last_run, spot_check
from gpuflow.engine.executors.base import Executor
from gpuflow.engine.executors.opening import local_workers
from gpuflow.engine.executors.placement import Placement
from gpuflow.engine.executors.slurm.node import node_counts
from gpuflow.engine.executors.tuning import GPU_THREADS
from gpuflow.engine.input_matching import EarlierInput
from gpuflow.engine.plan import Layout, Worker, chunk_shape, plan_tasks
from gpuflow.engine.request import Planned, Request
from gpuflow.engine.reuse import Source, source_for
from gpuflow.engine.store import creation, lease
from gpuflow.engine.store.chunks import Results
from gpuflow.engine.store.location import Location
from gpuflow.engine.store.memory import require_fit
from gpuflow.engine.store.reader import open_record
from gpuflow.engine.tasks.device_faults import DeviceLostError
from gpuflow.engine.workload import RaisedInTrialError
from gpuflow.errors import RunError, WorkflowError, blame, with_details

_USUAL_GPU = Gpu("a GPU", 40 * 2**30, 80)
_SURELY_FITS_BYTES = 2**26
_TRIAL_ATTEMPTS = 4


def tried_here(request: Request) -> Request:
    """With the workload's trial done, unless only a worker can do it."""
    trial, placement = request.workload.trial, request.placement
    if trial is None:
        return request
    if trial.why_not_sent and placement.kind != "direct":
        raise WorkflowError(trial.why_not_sent, ("workflow",))
    if placement.kind in ("cuda", "running") and not request.dry_run:
        return request
    backend = open_backend("auto" if missing_for(placement.backend) else placement.backend)
    try:
        return replace(request, workload=trial.conclude(trial.measure(backend)))
    except DeviceLostError as error:
        raise _failed_trial(request, error) from None
    except RaisedInTrialError:
        # A job may have the GPU that the function needs, where a login node has none.
        if placement.slurm is not None and not request.dry_run and may_use_gpu(placement.backend):
            return request
        raise


def tried_on_a_worker(request: Request, executor: Executor) -> Request:
    trial, reader = request.workload.trial, request.workload.reader
    assert trial is not None
    executor.require_files(None, "", reader.paths if reader else ())
    for attempt in range(_TRIAL_ATTEMPTS):
        try:
            measured = executor.call(partial(trial.measure, attempt=attempt))
            return replace(request, workload=trial.conclude(measured))
        except DeviceLostError as error:  # the worker is replaced
            lost = error
    raise _failed_trial(request, lost)


def _failed_trial(request: Request, lost: DeviceLostError) -> RunError:
    failure = RunError(f"the GPU failed in the trial of {request.workload.name}:")
    return with_details(failure, lost.traceback_text)


def require_free(request: Request, location: Location) -> None:
    """What can be refused of an output without knowing what will be written there."""
    with _reading(location):
        lease.require_free(location)
        last_run.require_no_queued_run(location, request.detached and request.detached.name)
        creation.own_record(location)


@contextmanager
def _reading(location: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WorkflowError(f"{location.url} cannot be read: {error}", ("output",)) from None


def checked(
    request: Request, location: Location | None
) -> tuple[Request, Layout, creation.Existing]:
    """The request with its source of points, its chunks, and what is at its output."""
    workload = request.workload
    if location is None:
        require_fit(workload)
    layout, existing = laid_out(request, location)
    if existing.record is not None:
        workload = workload.keeping(existing.arrays)
        request = replace(request, workload=workload)
    if request.reuse is not None:
        with blame("--reuse"):
            request = replace(request, source=source_for(request.reuse, workload))
    reader = workload.reader
    if location and existing.record and reader and reader.is_lazy and not request.dry_run:
        results = Results(location, workload.outputs, layout)
        if place := EarlierInput(results, layout, reader, [0] * len(layout.shape)).first_change():
            raise WorkflowError(
                f"{location.url} holds a different run: the input differs at {place}. "
                "Choose another output, or replace it with --overwrite",
                ("output",),
            )
    return request, layout, existing


def require_same_results(request: Request, existing: creation.Existing, executor: Executor) -> None:
    """Refuse to keep or reuse points that the workload would now compute differently."""
    workload, sources = request.workload, {"--reuse": request.source}
    if request.url is not None and existing.record is not None:
        indices = tuple(map(np.arange, workload.sizes.values()))
        offsets = (0,) * len(indices) if workload.reader and workload.reader.is_lazy else None
        sources["output"] = Source(request.url, indices, existing.record.identity, offsets)
    for key, source in sources.items():
        if source and (found := executor.call(partial(spot_check.difference, workload, source))):
            remedies = open_record(source.url)[1].remedies(workload.provenance)
            raise WorkflowError(
                f"{source.url} holds a different run: {found}{remedies}. Else compute it anew, "
                + ("with --overwrite" if key == "output" else "without --reuse"),
                (key,),
            )


def laid_out(request: Request, location: Location | None) -> tuple[Layout, creation.Existing]:
    workload = request.workload
    chunk = chunk_shape(workload, request.chunks)
    existing = creation.Existing([])
    if location is not None:
        with _reading(location):
            existing = creation.inspect(location, workload, request.overwrite)
    kept = existing.record and existing.record.chunk
    return creation.layout_of(workload, kept or chunk), existing


def planned(
    request: Request,
    location: Location | None,
    layout: Layout,
    existing: creation.Existing,
    workers: list[Worker],
    dashboard: str | None,
) -> Planned:
    plan = plan_tasks(request.workload, layout, workers, request.chunks_per_task)
    lacking_memory, cost = _lacking_memory(request, workers), request.workload.cost
    if lacking_memory and cost.must_fit and not request.dry_run:
        needed, available = (
            x / 2**30 for x in (cost.working_bytes, cost.working_bytes - lacking_memory)
        )
        raise WorkflowError(
            f"the vectors of one point ({request.workload.summary}) need {needed:,.1f} GiB, "
            f"but a worker has {available:,.1f} GiB"
        )
    return Planned(
        request,
        plan,
        workers,
        dashboard,
        resuming=existing.record is not None,
        lacking_bytes=_lacking_bytes(request, location, existing),
        lacking_memory=lacking_memory,
    )


def _lacking_memory(request: Request, workers: list[Worker]) -> int:
    needed = request.workload.cost.working_bytes
    if needed < _SURELY_FITS_BYTES:
        return 0
    available = min(worker.memory_bytes or host_memory_bytes() for worker in workers)
    if request.placement.kind == "cpu":
        available = min(available, host_memory_bytes() // len(workers))
    return max(0, needed - available)


def _lacking_bytes(request: Request, location: Location | None, existing: creation.Existing) -> int:
    if location is None or (free := location.free_bytes()) is None:
        return 0
    lacking = request.workload.points * request.workload.bytes_per_point - free
    if lacking > 0:  # what the store holds already is kept or replaced
        lacking -= sum(sum(location.sizes(name).values()) for name in existing.arrays)
    return max(0, lacking)


def expected_workers(placement: Placement, lines: int) -> list[Worker]:
    """Guess a dry run's workers. A running scheduler is taken to have one like this machine."""
    worker = Worker(CPU.name, CPU.device, 1, CPU.batch_bytes())
    gpus = (_USUAL_GPU,) if placement.kind == "slurm" else visible_gpus()
    count = 1 if placement.kind == "running" else local_workers(placement, lines)
    if may_use_gpu(placement.backend) and not placement.reason and gpus:
        gpu = gpus[0]
        name = "cupy" if placement.backend == "auto" else placement.backend
        threads = GPU_THREADS if placement.kind in ("cuda", "slurm", "allocation") else 1
        worker = Worker(name, gpu.name, threads, gpu.batch_bytes(), gpu.memory_bytes)
        count *= (placement.slurm or {}).get("gpus", 1)
    elif placement.kind == "slurm":
        from gpuflow.engine.executors.slurm.scripts import job_memory_bytes

        worker = worker._replace(memory_bytes=job_memory_bytes(placement.slurm or {}))
    if placement.kind == "allocation":
        per_node = len(gpus) if worker.has_gpu else cpu_cores()
        count = per_node * sum(node_counts())
    return [worker] * count
