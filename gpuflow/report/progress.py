"""The plan, the progress and the summary of a run."""

import math
import shlex
import sys
import time
from collections import Counter
from collections.abc import Callable
from urllib.parse import urljoin

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from gpuflow.engine.request import Planned
from gpuflow.engine.tally import Tally
from gpuflow.report.flags import doubt_lines, flag_lines
from gpuflow.report.text import counted, duration, printable, rate, size

_SECONDS_BETWEEN_LINES = 10.0  # where there is no terminal for a bar
_CLUSTERS = {
    "direct": "direct loop",
    "cpu": "cpu cluster",
    "cuda": "cuda cluster",
    "slurm": "Slurm jobs",
    "running": "running Dask cluster",
}


class Reporter:
    """Listens to a run. Close it, so that a failure leaves the terminal tidy."""

    def __init__(
        self,
        quiet: bool,
        on_prepared: Callable[[], None] = lambda: None,
        on_warning: Callable[[str], None] = lambda text: None,
    ) -> None:
        self._quiet, self._on_prepared, self._on_warning = quiet, on_prepared, on_warning
        self._bar: Progress | None = None

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def note(self, text: str) -> None:
        if not self._quiet:
            print(printable(text), flush=True)

    def _line(self, label: str, text: str) -> None:
        self.note(f"{label:<10} {text}")

    def planned(self, planned: Planned) -> None:
        request, plan = planned.request, planned.plan
        workload = self._workload = request.workload
        self._url = request.url
        axes = " x ".join(f"{name} {length:,}" for name, length in workload.sizes.items())
        self._line("Workflow", f"{workload.name}: {workload.summary}")
        self._line("Points", f"{workload.points:,}" + (f" ({axes})" if axes else ""))
        kinds = Counter(f"{worker.backend} on {worker.device}" for worker in planned.workers)
        workers = "; ".join(
            f"{counted(count, 'worker')} with {kind}" for kind, count in kinds.items()
        )
        self._line("Runs on", f"{_CLUSTERS[request.placement.kind]}, {workers}")
        if request.placement.reason:
            self._line("", f"chosen because {request.placement.reason}")
        chunks, tasks = counted(plan.layout.chunk_count, "chunk"), counted(plan.task_count, "task")
        self._line("Plan", f"{chunks} in {tasks}")
        points = min(workload.points, plan.chunks_per_task * math.prod(plan.layout.chunk))
        self._line(
            "Each task",
            f"up to {counted(points, 'point')}, writing {size(points * workload.bytes_per_point)}; "
            f"memory of about {size(plan.batch_points * workload.cost.working_bytes)}, "
            f"for batches of up to {counted(plan.batch_points, 'point')}",
        )
        total = size(workload.points * workload.bytes_per_point)
        resuming = ", resuming" if planned.resuming else ""
        self._line("Output", f"{request.url or 'in memory'}, {total}{resuming}")
        self._extras(planned)
        self._started = self._last_line = time.monotonic()
        console = Console()
        if console.is_terminal and not (self._quiet or request.dry_run or console.is_jupyter):
            columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}")
            self._bar = Progress(*columns, console=console, transient=True)
            self._bar_task = self._bar.add_task("starting", total=workload.points)
            self._bar.start()

    def _extras(self, planned: Planned) -> None:
        request, placement = planned.request, planned.request.placement
        self._report = placement.report
        for warning in request.workload.warnings:
            self._alert(warning)
            self._on_warning(warning)
        if planned.lacking_bytes:
            self._alert(f"the disk is too small for it, by {size(planned.lacking_bytes)}")
        if planned.lacking_memory:
            self._alert(
                f"one point needs about {size(request.workload.cost.working_bytes)}, which is "
                f"{size(planned.lacking_memory)} more memory than a worker has"
            )
        if planned.is_outdated:
            self._alert(
                "an earlier gpuflow computed the points that are kept or reused, and could mark "
                "some wrong ones good (see docs/store.md); to compute all anew, use --overwrite "
                "and no --reuse"
            )
        if request.source is not None:
            source, tracked = request.source, request.workload.line_axis
            self._line("Reusing", f"up to {counted(source.points, 'point')} of {source.url}")
            if tracked and not source.points:
                self._line("", f"only whole lines along {tracked}, which is tracked, can be reused")
        if planned.dashboard:
            self._line("Dashboard", planned.dashboard)
            if any(worker.has_gpu for worker in planned.workers):
                self._line("GPU use", urljoin(planned.dashboard, "gpu"))
        if placement.slurm is not None and request.dry_run:
            from gpuflow.engine.executors import slurm

            if not slurm.interface_of(placement.slurm):
                self._alert("only jobs on this machine reach the scheduler; set cluster.interface")
            for line in ("", *slurm.job_script(placement.slurm).splitlines()):
                self.note(line)

    def _alert(self, text: str, label: str = "Warning") -> None:
        """Shown even when the run is quiet."""
        print(printable(f"{label:<10} {text}"), file=sys.stderr if self._quiet else None)

    def prepared(self) -> None:
        self._on_prepared()

    def advanced(self, tally: Tally, under_way: float) -> None:
        now, total = time.monotonic(), self._workload.points
        under_way = min(under_way, total - tally.done)
        done, computed = tally.done + under_way, tally.computed + under_way
        text = f"{done:,.{2 if under_way else 0}f} of {total:,} points"
        if computed:
            elapsed = now - self._started
            left = (total - done) * elapsed / computed
            text += f", {rate(computed, elapsed)}, {duration(left)} left"
        if self._bar is not None:
            self._bar.update(self._bar_task, completed=done, description=text)
        elif now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            self._line("Progress", text)

    def finished(self, tally: Tally, seconds: float) -> None:
        self.close()
        computed = tally.computed
        text = "nothing left to compute"
        if computed:
            text = f"{counted(computed, 'point')} in {duration(seconds)}, {rate(computed, seconds)}"
        if tally.kept:
            text += f"; {counted(tally.kept, 'point')} kept from before"
        if tally.reused:
            text += f"; {counted(tally.reused, 'point')} reused"
        self._line("Done", text + ("" if tally.flagged else "; all good"))
        if tally.interpolation:
            self._line("Method", tally.interpolation)
        if tally.changed:
            text = f"the input has changed at {counted(tally.changed, 'point')} of the earlier run"
            self._alert(text := f"{text}, which were computed anew")
            self._on_warning(text)
        for line in doubt_lines(tally, self._workload):
            self._line("Note", line)
        for line in (flags := flag_lines(tally, self._workload)):
            self._alert(line, "Flagged")
        if flags:
            self._on_warning("\n".join(flags))
        if self._report is not None:
            self._line("Report", self._report)
        if self._url is not None:
            # Given as text, a local path with :: in it would be taken for a chain of URLs.
            is_split = "::" in self._url and "://" not in self._url
            store = f"zarr.storage.LocalStore({self._url!r})" if is_split else repr(self._url)
            self._line("Open with", f"xarray.open_zarr({store})")
            self._line("Plot with", shlex.join(["gpuflow", "plot", self._url]))

    def hold_open(self, dashboard: str) -> None:
        try:
            print(f"The dashboard stays at {dashboard} until Ctrl-C", flush=True)
            while True:
                time.sleep(3600)
        except KeyboardInterrupt:
            return
