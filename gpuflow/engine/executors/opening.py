"""Opening the executor that a placement calls for."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from gpuflow.backends.cpu.cores import cpu_cores
from gpuflow.engine.executors.base import Executor
from gpuflow.engine.executors.direct import DirectLoop
from gpuflow.engine.executors.own_cluster import own_cluster
from gpuflow.engine.executors.placement import Placement
from gpuflow.errors import WorkflowError


def local_workers(placement: Placement, chunks: int) -> int:
    """No more than there are chunks to share out."""
    if placement.kind == "direct":
        return 1
    return placement.workers or min(cpu_cores(), chunks)


@contextmanager
def open_executor(
    placement: Placement, chunks: int, tell: Callable[[str], None]
) -> Iterator[Executor]:
    if placement.kind == "direct":
        yield DirectLoop(placement.backend)
        return
    if placement.kind == "slurm" and shutil.which("sbatch") is None:
        cause = "sbatch is not on the PATH; run this where jobs are submitted"
        raise WorkflowError(cause, ("cluster",))
    with ExitStack() as stack:
        host = None
        if placement.scheduler is None:
            host = stack.enter_context(own_cluster(placement, local_workers(placement, chunks)))
        # Imported only now, while the cluster starts.
        import zarr  # noqa: F401

        from gpuflow.engine.executors.dask_graph import DaskGraph, connect

        scheduler = placement.scheduler if host is None else host.address()
        client = (
            stack.enter_context(connect(scheduler)) if isinstance(scheduler, str) else scheduler
        )
        assert client is not None
        yield DaskGraph(client, placement, tell, host.require_alive if host else lambda: None)
