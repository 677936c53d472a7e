"""`gpuflow.sweep`, `submit`, `status` and `plot`"""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuflow.errors import Cancelled, RunError

if TYPE_CHECKING:
    import xarray
    from distributed import Client
    from matplotlib.figure import Figure

    from gpuflow.detached.job import Job


def sweep(
    workflow: str | os.PathLike[str] | Mapping[str, Any],
    *,
    output: str | os.PathLike[str] | None = None,
    set: Mapping[str, Any] | None = None,  # noqa: A002 (the command's --set)
    backend: str | None = None,
    cluster: str | Mapping[str, Any] | None = None,
    workers: int | None = None,
    dashboard: str | None = None,
    client: "Client | None" = None,
    keep_open: bool = False,
    report: str | os.PathLike[str] | None = None,
    reuse: str | os.PathLike[str] | None = None,
    plugin: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    verbose: bool = False,
) -> "xarray.Dataset":
    """Run a workflow, or resume it, and return its result.

    Args:
        workflow: The path of a workflow file, or a mapping with the same keys. In a mapping,
            operators may be NumPy, SciPy sparse or QuTiP objects, an input may be a DataArray, a
            Dataset or a Dask array, and "workflow" may be a function under `gpuflow.workload`.
        output: Path or URL of the store. A mapping without one gives a result in memory.
        set: Values to change, by dotted key: ``{"sweep.amp.num": 500}``.
        backend: "auto", "numpy", "cupy", "pycuda" or "magma".
        cluster: "auto", "cuda", "cpu", "direct", "slurm", "allocation", a scheduler's address or
            file, or a mapping as in a workflow. With "auto" the current Dask client is used if
            there is one.
        workers: How many workers to start.
        dashboard: HOST:PORT for the dashboard of a cluster that this call starts.
        client: A Dask client to run on. It is left open.
        keep_open: Leave the dashboard up after the run, until an interrupt.
        report: A .html file for Dask's performance report.
        reuse: The store of a run that differs only in its axes' values, or whose input has
            since grown. Its good points are copied, not computed.
        plugin: A Python file to run, which defines the function that the workflow names.
        dry_run: Check the workflow and print the plan. The dataset returned is empty.
        overwrite: Replace a gpuflow store at the output.
        quiet: Print nothing but flagged points.
        verbose: Also print each worker's arrival and loss, and tracebacks.

    Returns:
        The axes as coordinates, the results, and ``status``: 1 where a point is good.

    Raises:
        WorkflowError: For bad input, before anything is started or written.
        RunError: If the run fails. Calling again keeps the finished chunks.

    Warns:
        UserWarning: If points are flagged. The message has a line for each cause.
    """
    options = {name: x for name, x in locals().items() if name not in ("workflow", "set")}
    # Imported here so that `import gpuflow`, and with it `gpuflow --help`, stays instant.
    import xarray

    from gpuflow.engine.store.reader import open_result
    from gpuflow.launch import Options, launch

    doubts: list[str] = []
    chosen = Options(assignments=set or {}, on_warning=doubts.append, **options)
    try:
        url, finished = launch(workflow, chosen)
    except Cancelled:
        raise RunError("the run was cancelled") from None
    for text in doubts:  # only now, so that a warning that is made an error costs no results
        warnings.warn(text, stacklevel=2)
    if finished.in_memory is not None:
        return finished.in_memory.dataset()
    if url is None or dry_run:
        return xarray.Dataset()
    return open_result(url)


def submit(
    workflow: str | os.PathLike[str] | Mapping[str, Any],
    *,
    output: str | os.PathLike[str] | None = None,
    set: Mapping[str, Any] | None = None,  # noqa: A002 (the command's --set)
    backend: str | None = None,
    cluster: str | Mapping[str, Any] | None = None,
    workers: int | None = None,
    dashboard: str | None = None,
    client: "Client | None" = None,
    keep_open: bool = False,
    report: str | os.PathLike[str] | None = None,
    reuse: str | os.PathLike[str] | None = None,
    plugin: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    verbose: bool = False,
) -> "Job":
    """Start a workflow in a process of its own, or as a Slurm job, and return without waiting.

    The arguments are those of `sweep`. There must be an output, beside which the run writes its
    log. The run outlives this program.

    Returns:
        A job with ``status()``, ``result()``, ``cancel()`` and ``dashboard``.

    Raises:
        WorkflowError: For bad input, before anything is submitted.
    """
    options = {name: x for name, x in locals().items() if name not in ("workflow", "set")}
    from gpuflow.detached import submission
    from gpuflow.detached.job import Job
    from gpuflow.launch import Options

    return Job(*submission.submit(workflow, Options(assignments=set or {}, **options)))


def status(store: str | os.PathLike[str]) -> dict[str, Any]:
    """How far a store has got and how its last run stands: what ``gpuflow status --json`` prints.

    Raises:
        WorkflowError: If there is no gpuflow store at that path or URL.
    """
    from gpuflow.inputs.paths import resolve
    from gpuflow.report.status import status_of

    return status_of(resolve(os.fspath(store), Path.cwd()))


def plot(
    result: "xarray.Dataset | xarray.DataArray | str | os.PathLike[str]",
    variable: str | None = None,
    select: Mapping[str, float] | None = None,
    x: str | None = None,
    levels: Sequence[int] | None = None,
    log: bool = False,
) -> "Figure":
    """Draw the picture that suits a result, as ``gpuflow plot`` does. It needs no display.

    Args:
        result: What `sweep` returned, a store's path, or an array that was made from a result.
        variable: The one to show. One with a value for each level is drawn as a curve for each.
        select: Axes, or dimensions such as ``level``, to fix at their nearest value.
        x: The coordinate to draw against. By default it is the first axis.
        levels: Only these levels. Over two axes, each gets a map.
        log: Show the values on a logarithmic scale.

    Raises:
        WorkflowError: If the result has no such variable, coordinate or level.
    """
    from gpuflow.report.plot import draw

    return draw(result, variable, select or {}, x, levels, log)
