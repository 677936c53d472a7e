"""Sharing a stack of matrices among CPU cores, which beats a threaded BLAS on each in turn."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

_LEAST_WORK = 2**18  # in entries times rows: less is not worth starting a thread
_PARTS_PER_THREAD = 4
_sharing = threading.Lock()  # BLAS's thread count is global


def cpu_cores() -> int:
    from dask.system import CPU_COUNT  # it honours affinity and container limits

    return int(CPU_COUNT)


def host_memory_bytes() -> int:
    """This machine's memory, or less if a container, a job or `ulimit` allows less."""
    import resource

    from distributed.system import memory_limit

    cap = resource.getrlimit(resource.RLIMIT_AS)[0]
    return min(memory_limit(), cap) if cap > 0 else int(memory_limit())


@cache
def _blas() -> Any:
    import scipy.linalg  # noqa: F401 (its BLAS must be loaded to be found)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def blas_threads() -> int:
    """How many cores this process was told to use."""
    return int(min((library["num_threads"] for library in _blas().info()), default=1))


def on_cores(
    solve: Callable[[slice], None], shape: tuple[int, ...], cores: int, least: int = 1
) -> None:
    """Call `solve`, which must release the GIL, on parts of at least `least` matrices."""
    count, rows, columns = shape
    work = count * rows * columns * min(rows, columns)
    threads = min(cores, count // least, work // _LEAST_WORK)
    if threads < 2 or not _sharing.acquire(blocking=False):
        solve(slice(0, count))
        return
    pieces = threads * min(_PARTS_PER_THREAD, count // least // threads)
    parts = [slice(count * k // pieces, count * (k + 1) // pieces) for k in range(pieces)]
    try:
        with _blas().limit(limits=cores // threads), ThreadPoolExecutor(threads) as pool:
            list(pool.map(solve, parts))
    finally:
        _sharing.release()
