"""Opening the executor that a placement calls for."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from gpuflow.backends.cpu.cores import cpu_cores
from gpuflow.engine.executors.base import Executor, Observer
from gpuflow.engine.executors.direct import DirectLoop
from gpuflow.engine.executors.own_cluster import own_cluster
from gpuflow.engine.executors.placement import Placement
from gpuflow.errors import WorkflowError


def local_workers(placement: Placement, chunks: int) -> int:
    """No more than there are chunks to share out."""
    if placement.kind == "direct":
        return 1
    return placement.workers or min(cpu_cores(), chunks)


def require_commands(placement: Placement) -> None:
    needed = {"slurm": "sbatch", "allocation": "srun"}.get(placement.kind)
    if needed and shutil.which(needed) is None:
        cause = f"{needed} is not on the PATH; run this where jobs are submitted"
        raise WorkflowError(cause, ("cluster",))


@contextmanager
def open_executor(placement: Placement, chunks: int, observer: Observer) -> Iterator[Executor]:
    if placement.kind == "direct":
        yield DirectLoop(placement.backend, observer)
        return
    with ExitStack() as stack:
        host = None
        if placement.scheduler is None:
            # A local cluster's own process finds its settings, so that it need not wait for Dask.
            placement = placement if placement.is_local else placement.secured()
            host = stack.enter_context(own_cluster(placement, local_workers(placement, chunks)))
        # Imported only now, while the cluster starts.
        import zarr  # noqa: F401

        from gpuflow.engine.executors.connection import connect
        from gpuflow.engine.executors.dask_graph import DaskGraph

        require_alive = host.require_alive if host else lambda is_unreachable: None
        client = placement.scheduler if host is None else host.address()
        if isinstance(client, str):
            try:
                client = stack.enter_context(connect(client, placement.tls))
            except WorkflowError:
                require_alive(is_unreachable=True)
                raise
        assert client is not None
        with closing(DaskGraph(client, placement, observer, require_alive)) as graph:
            yield graph
