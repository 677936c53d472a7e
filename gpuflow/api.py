"""`gpuflow.sweep` and `gpuflow.plot`"""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import xarray
    from distributed import Client
    from matplotlib.figure import Figure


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
) -> "xarray.Dataset":
    """Run a workflow, or resume it, and return its result.

    Args:
        workflow: The path of a workflow file, or a mapping with the same keys. In a mapping,
            operators may be NumPy, SciPy sparse or QuTiP objects, an input may be a DataArray, a
            Dataset or a Dask array, and "workflow" may be a function under `gpuflow.workload`.
        output: Path or URL of the store. A mapping without one gives a result in memory.
        set: Values to change, by dotted key: ``{"sweep.amp.num": 500}``.
        backend: "auto", "numpy", "cupy", "pycuda" or "magma".
        cluster: "auto", "cuda", "cpu", "direct", "slurm", a scheduler's address, or a mapping
            as in a workflow. With "auto" the current Dask client is used if there is one.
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

    from gpuflow.inputs.paths import zarr_store
    from gpuflow.launch import Options, launch

    doubts: list[str] = []
    chosen = Options(assignments=set or {}, on_warning=doubts.append, **options)
    url, finished = launch(workflow, chosen)
    for text in doubts:  # only now, so that a warning that is made an error costs no results
        warnings.warn(text, stacklevel=2)
    if finished.in_memory is not None:
        return finished.in_memory.dataset()
    if url is None or dry_run:
        return xarray.Dataset()
    # Given as text, a path with :: in it would be taken for a chain of URLs.
    result: xarray.Dataset = xarray.open_zarr(zarr_store(url) if "::" in url else url)
    return result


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
