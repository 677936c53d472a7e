"""From a workflow and options to a finished run: what the command and `gpuflow.sweep` share."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuflow.engine.executors.placement import Placement, place
from gpuflow.engine.request import Finished, Request
from gpuflow.engine.run import run
from gpuflow.engine.store.reader import open_record
from gpuflow.engine.workload import Workload
from gpuflow.errors import WorkflowError, blame
from gpuflow.inputs.cluster import Cluster
from gpuflow.inputs.document import Document
from gpuflow.inputs.paths import resolve, usable_path
from gpuflow.inputs.settings import Settings
from gpuflow.options import Options
from gpuflow.report.progress import Reporter
from gpuflow.studies import building
from gpuflow.workloads import registry

if TYPE_CHECKING:
    from distributed import Client


def launch(
    workflow: str | os.PathLike[str] | Mapping[str, Any], options: Options
) -> tuple[str | None, Finished]:
    """Run it. Returns the store's URL, if there is one, and what the run did."""
    with requested(workflow, options) as request, closing(reporter_for(options)) as reporter:
        return request.url, run(request, reporter)


def reporter_for(options: Options) -> Reporter:
    return Reporter(options.quiet, options.on_prepared, options.on_warning, options.verbose)


@contextmanager
def opened(
    workflow: str | os.PathLike[str] | Mapping[str, Any], options: Options
) -> Iterator[Document]:
    """Bad input that is found in this block gets its file and line."""
    document = Document.read(workflow)
    with document.locating():
        _apply(options, document)
        yield document


@contextmanager
def requested(
    workflow: str | os.PathLike[str] | Mapping[str, Any], options: Options
) -> Iterator[Request]:
    with opened(workflow, options) as document:
        definition = registry.definition_of(document, options.plugin)
        settings = registry.settings_of(document, definition)
        url, reuse = _output(settings, document, options), _reuse(options.reuse)
        try:
            workload = building.build(settings, document, definition)
        except MemoryError as error:
            raise WorkflowError(f"there is not enough memory here to set it up: {error}") from None
        folder = document.folder if options.cluster is None else Path.cwd()
        placement = _placement(settings, workload, options.client, folder)
        yield Request(
            workload,
            _with_report(placement, options.report),
            url,
            settings.chunks,
            overwrite=options.overwrite,
            dry_run=options.dry_run,
            keep_open=options.keep_open,
            chunks_per_task=options.chunks_per_task,
            reuse=reuse,
            command=options.command,
        )


def _apply(options: Options, document: Document) -> None:
    """Write the options into the workflow, so that both are checked in one place."""
    for key, value in (options.set or {}).items():
        document.override(key, value, f"--set {key}")
    written = document.data.get("cluster")
    written_kind = written.get("kind") if isinstance(written, dict) else None
    for key in ("output", "backend", "cluster"):
        # Naming the file's own kind of cluster keeps its settings.
        is_same = key == "cluster" and options.cluster == written_kind
        if (value := getattr(options, key)) is not None and not is_same:
            document.override(key, value, f"--{key}")
    for key in ("workers", "dashboard"):
        if (value := getattr(options, key)) is not None:
            if isinstance(kind := document.data.get("cluster"), str):
                document.data["cluster"] = {"kind": kind}
            document.override(f"cluster.{key}", value, f"--{key}")


def _placement(
    settings: Settings, workload: Workload, client: "Client | None", folder: Path
) -> Placement:
    cluster = settings.cluster
    if isinstance(cluster, str):
        cluster = Cluster(kind=cluster)
    placement = place(cluster, settings.backend, client, folder)
    is_free = (cluster.kind, settings.backend, cluster.devices) == ("auto", "auto", None)
    if workload.why_no_gpu and is_free and placement.kind in ("cuda", "direct"):
        return place(cluster, "numpy", client)._replace(reason=workload.why_no_gpu)
    return placement


def _with_report(placement: Placement, report: str | os.PathLike[str] | None) -> Placement:
    if report is None:
        return placement
    with blame("--report"):
        path = usable_path(report).absolute()
    if placement.kind == "direct":
        raise WorkflowError("it is Dask's, and the direct loop does not use Dask", ("--report",))
    if path.suffix.lower() != ".html" or path.is_dir() or not os.access(path.parent, os.W_OK):
        cause = f"must be a .html file that can be written, but is {report}"
        raise WorkflowError(cause, ("--report",))
    return placement._replace(report=str(path))


def _reuse(given: str | os.PathLike[str] | None) -> str | None:
    with blame("--reuse"):
        return None if given is None else open_record(resolve(os.fspath(given), Path.cwd()))[0].url


def _output(settings: Settings, document: Document, options: Options) -> str | None:
    with blame("output"):
        if settings.output is None:
            return resolve(f"{document.path.stem}.zarr", Path.cwd()) if document.path else None
        if not settings.output.strip():
            raise WorkflowError("must be a path or a URL, but is empty")
        return resolve(settings.output, document.folder if options.output is None else Path.cwd())
