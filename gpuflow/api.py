"""`gpuflow.sweep`, `submit`, `function`, `status` and `plot`"""

import functools
import inspect
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from gpuflow.errors import Cancelled, RunError
from gpuflow.options import Options, SweepOptions

if TYPE_CHECKING:
    import xarray
    from matplotlib.figure import Figure

    from gpuflow.detached.job import Job


Workflow = str | os.PathLike[str] | Mapping[str, Any]
P = ParamSpec("P")
R = TypeVar("R")


def _taking(
    options: Callable[P, SweepOptions],
) -> Callable[[Callable[[Workflow, SweepOptions], R]], Callable[Concatenate[Workflow, P], R]]:
    """Gives a function the options' fields as its keyword arguments, for editors and `help` too."""

    def decorate(function: Callable[[Workflow, SweepOptions], R]) -> Any:
        @functools.wraps(function)
        def with_keywords(workflow: Workflow, **keywords: Any) -> R:
            return function(workflow, SweepOptions(**keywords))

        own = inspect.signature(function)
        parameters = [own.parameters["workflow"], *inspect.signature(options).parameters.values()]
        with_keywords.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]
        return with_keywords

    return decorate


@_taking(SweepOptions)
def sweep(workflow: Workflow, options: SweepOptions) -> "xarray.Dataset":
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

    Example:
        >>> qubit = {"workflow": "floquet", "hamiltonian": "sz/2 + A*cos(omega*t)*sx"}
        >>> qubit |= {"parameters": {"omega": 3}, "sweep": {"A": [0, 0.5]}}
        >>> gpuflow.sweep(qubit, cluster="direct", quiet=True).quasienergy.sizes
        Frozen({'A': 2, 'level': 2})
    """
    # Imported here so that `import gpuflow`, and with it `gpuflow --help`, stays instant.
    import xarray

    from gpuflow.engine.store.reader import open_result
    from gpuflow.launch import launch

    doubts: list[str] = []
    chosen = Options(**vars(options), on_warning=doubts.append)
    try:
        url, finished = launch(workflow, chosen)
    except Cancelled:
        raise RunError("the run was cancelled") from None
    for text in doubts:  # only now, so that a warning that is made an error costs no results
        warnings.warn(text, stacklevel=3)
    if finished.in_memory is not None:
        return finished.in_memory.dataset()
    if url is None or options.dry_run:
        return xarray.Dataset()
    return open_result(url)


@_taking(SweepOptions)
def submit(workflow: Workflow, options: SweepOptions) -> "Job":
    """Start a workflow in a process of its own, or as a Slurm job, and return without waiting.

    The arguments are those of `sweep`. There must be an output, beside which the run writes its
    log. The run outlives this program.

    Returns:
        A job with ``status()``, ``result()``, ``cancel()`` and ``dashboard``.

    Raises:
        WorkflowError: For bad input, before anything is submitted.

    Example:
        >>> stack = {"workflow": "svd", "input": {"random": [5, 4, 4]}}
        >>> job = gpuflow.submit(stack, output="later.zarr", cluster="direct", quiet=True)
        >>> job.result().singular_value.shape
        (5, 4)
    """
    from gpuflow.detached import submission
    from gpuflow.detached.job import Job

    return Job(*submission.submit(workflow, Options(**vars(options))))


def function(
    workflow: Workflow,
    arguments: Sequence[str] | str,
    *,
    set: Mapping[str, Any] | None = None,  # noqa: A002
    backend: str | None = None,
    plugin: str | os.PathLike[str] | None = None,
) -> Callable[..., dict[str, Any]]:
    """Make a workflow a function of some of its parameters. It runs in this process, with no store.

    Args:
        workflow: As for `sweep`, as are ``set``, ``backend`` and ``plugin``.
        arguments: The parameters that become keyword arguments. An axis among them is no longer
            swept, and a name that ``find`` varies is no longer searched for.

    Returns:
        A function whose arguments broadcast against each other; a list parameter keeps its own last
        dimension. It returns each result and ``status``, with the arguments' shape, then the
        workflow's axes, then the result's own dimensions. They are CuPy's if an argument is.

    Raises:
        WorkflowError: For bad input.

    Example:
        >>> levels = {"workflow": "eig", "matrix": "3*sx + g*sz", "parameters": {"g": 0}}
        >>> f = gpuflow.function(levels | {"structure": "hermitian"}, ["g"])
        >>> f(g=[0, 4])["eigenvalue"].round(9)
        array([[-3.,  3.],
               [-5.,  5.]])
    """
    from gpuflow.launch import opened
    from gpuflow.studies.function import WorkflowFunction

    with opened(workflow, Options(set=set, backend=backend)) as document:
        names = [arguments] if isinstance(arguments, str) else list(arguments)
        return WorkflowFunction(document, names, plugin)


def status(store: str | os.PathLike[str]) -> dict[str, Any]:
    """How far a store has got and how its last run stands: what ``gpuflow status --json`` prints.

    Raises:
        WorkflowError: If there is no gpuflow store at that path or URL.

    Example:
        >>> stack = {"workflow": "svd", "input": {"random": [5, 4, 4]}}
        >>> _ = gpuflow.sweep(stack, output="stack.zarr", cluster="direct", quiet=True)
        >>> gpuflow.status("stack.zarr")["good"]
        5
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
    mean: str | None = None,
) -> "Figure":
    """Draw the picture that suits a result, as ``gpuflow plot`` does. It needs no display.

    Args:
        result: What `sweep` returned, a store's path, or an array that was made from a result.
        variable: The one to show. One with a value for each level is drawn as a curve for each.
        select: Axes, or dimensions such as ``level``, to fix at their nearest value.
        x: The coordinate to draw against. By default it is the first axis.
        levels: Only these levels. Over two axes, each gets a map.
        log: Show the values on a logarithmic scale.
        mean: An axis to average over. A curve then has bars for the standard error.

    Raises:
        WorkflowError: If the result has no such variable, coordinate or level.

    Example:
        >>> levels = {"workflow": "eig", "matrix": "sx + g*sz", "sweep": {"g": [-1, 0, 1]}}
        >>> result = gpuflow.sweep(levels, cluster="direct", quiet=True)
        >>> gpuflow.plot(result).savefig("levels.png")
    """
    from gpuflow.report.plot import draw

    return draw(result, variable, select or {}, x, levels, log, mean)
