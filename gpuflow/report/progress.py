"""The plan, the progress and the summary of a run."""

import math
import shlex
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any
from urllib.parse import urljoin

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from gpuflow.engine.executors.security import own_cluster_tls
from gpuflow.engine.pace import Pace
from gpuflow.engine.request import Planned
from gpuflow.engine.tally import Tally
from gpuflow.report.flags import doubt_lines, flag_lines
from gpuflow.text import counted, duration, printable, rate, size

_SECONDS_BETWEEN_LINES = 10.0  # where there is no terminal for a bar
_CLUSTERS = {
    "direct": "direct loop",
    "cpu": "cpu cluster",
    "cuda": "cuda cluster",
    "slurm": "Slurm jobs",
    "allocation": "Slurm allocation",
    "running": "running Dask cluster",
}


class Reporter:
    """Listens to a run. Close it, so that a failure leaves the terminal tidy."""

    def __init__(
        self,
        quiet: bool,
        on_prepared: Callable[[], None] = lambda: None,
        on_warning: Callable[[str], None] = lambda text: None,
        verbose: bool = False,
    ) -> None:
        self._verbose = verbose
        self._quiet, self._on_prepared, self._on_warning = quiet, on_prepared, on_warning
        self._bar: Progress | None = None

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _print(self, line: str, to_stderr: bool = False) -> None:
        print(printable(line), file=sys.stderr if to_stderr else None, flush=True)

    def note(self, text: str) -> None:
        if not self._quiet:
            self._print(text)

    def warn(self, text: str) -> None:
        self._alert(text)
        self._on_warning(text)

    def detail(self, text: str) -> None:
        if self._verbose:
            for line in text.splitlines():
                self._print(line)

    def waiting(self, dashboard: str | None) -> None:
        self.note(f"Waiting for a worker to join; the dashboard is at {dashboard}")

    def line(self, label: str, text: str) -> None:
        self.note(f"{label:<10} {text}")

    def planned(self, planned: Planned) -> None:
        request, plan = planned.request, planned.plan
        workload = self._workload = request.workload
        self._url = request.url
        axes = " x ".join(f"{name} {length:,}" for name, length in workload.sizes.items())
        self.line("Workflow", f"{workload.name}: {workload.summary}")
        self.line("Points", f"{workload.points:,}" + (f" ({axes})" if axes else ""))
        kinds = Counter(f"{worker.backend} on {worker.device}" for worker in planned.workers)
        workers = "; ".join(
            f"{counted(count, 'worker')} with {kind}" for kind, count in kinds.items()
        )
        self.line("Runs on", f"{_CLUSTERS[request.placement.kind]}, {workers}")
        if request.placement.reason:
            self.line("", f"chosen because {request.placement.reason}")
        chunks, tasks = counted(plan.layout.chunk_count, "chunk"), counted(plan.task_count, "task")
        self.line("Plan", f"{chunks} in {tasks}")
        points = min(workload.points, plan.chunks_per_task * math.prod(plan.layout.chunk))
        self.line(
            "Each task",
            f"up to {counted(points, 'point')}, writing {size(points * workload.bytes_per_point)}; "
            f"memory of about {size(plan.batch_points * workload.cost.working_bytes)}, "
            f"for batches of up to {counted(plan.batch_points, 'point')}",
        )
        total = size(workload.points * workload.bytes_per_point)
        resuming = ", resuming" if planned.resuming else ""
        self.line("Output", f"{request.url or 'in memory'}, {total}{resuming}")
        self._extras(planned)
        self._started = self._last_line = time.monotonic()
        console = Console()
        if console.is_terminal and not (self._quiet or request.dry_run or console.is_jupyter):
            columns = (
                BarColumn(),
                TaskProgressColumn(),
                TextColumn("{task.description}", markup=False),
            )
            self._bar = Progress(*columns, console=console, transient=True)
            self._bar_task = self._bar.add_task("starting", total=workload.points)
            self._bar.start()

    def _extras(self, planned: Planned) -> None:
        request, placement = planned.request, planned.request.placement
        self._report = placement.report
        for warning in request.workload.warnings:
            self.warn(warning)
        if planned.lacking_bytes:
            self._alert(f"the disk is too small for it, by {size(planned.lacking_bytes)}")
        if planned.lacking_memory:
            self._alert(
                f"one point needs about {size(request.workload.cost.working_bytes)}, which is "
                f"{size(planned.lacking_memory)} more memory than a worker has"
            )
        if request.source is not None:
            source, tracked = request.source, request.workload.line_axis
            self.line("Reusing", f"up to {counted(source.points, 'point')} of {source.url}")
            if tracked and not source.points:
                self.line("", f"only whole lines along {tracked}, which is tracked, can be reused")
        if planned.dashboard:
            self.line("Dashboard", planned.dashboard)
            if any(worker.has_gpu for worker in planned.workers):
                self.line("GPU use", urljoin(planned.dashboard, "gpu"))
        if placement.kind == "slurm" and request.dry_run:
            self._job_script(placement.slurm or {})

    def _job_script(self, settings: dict[str, Any]) -> None:
        from gpuflow.engine.executors.slurm import network, scripts

        if not (is_open := network.leaves_loopback(settings)):
            self._alert("only jobs on this machine reach the scheduler; set cluster.interface")
        tls = own_cluster_tls(leaves_loopback=False)
        address = f"{'tls' if tls or is_open else 'tcp'}://SCHEDULER:PORT"
        for line in ("", *scripts.worker_script(settings, address, None).splitlines()):
            self.note(line)

    def _alert(self, text: str, label: str = "Warning") -> None:
        """Shown even when the run is quiet."""
        self._print(f"{label:<10} {text}", to_stderr=self._quiet)

    def prepared(self) -> None:
        self._on_prepared()

    def advanced(self, done: float, pace: Pace) -> None:
        now, total = time.monotonic(), self._workload.points
        done = min(done, total)
        text = f"{done:,.{2 if done % 1 and done < 10 else 0}f} of {total:,} points"
        if pace.rate:
            text += f", {rate(pace.rate, 1)}, {duration((total - done) / pace.rate)} left"
        if pace.holdup:
            text += f"; {printable(pace.holdup)}"
        if self._bar is not None:
            self._bar.update(self._bar_task, completed=done, description=text)
        elif now - self._last_line >= max(_SECONDS_BETWEEN_LINES, (now - self._started) / 100):
            self._last_line = now
            self.line("Progress", text)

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
        self.line("Done", text + ("" if tally.flagged else "; all good"))
        if len(tally.shares) > 1:
            for gpu, (points, first, last) in sorted(tally.shares.items()):
                self.line("Share", f"{gpu}: {points / computed:.0%}, {rate(points, last - first)}")
        if tally.interpolation:
            self.line("Method", tally.interpolation)
        if tally.changed:
            text = f"the input has changed at {counted(tally.changed, 'point')} of the earlier run"
            self.warn(f"{text}, which were computed anew")
        for line in doubt_lines(tally, self._workload):
            self.line("Note", line)
        for line in (flags := flag_lines(tally, self._workload)):
            self._alert(line, "Flagged")
        if flags:
            self._on_warning("\n".join(flags))
        if self._report is not None:
            self.line("Report", self._report)
        if self._url is not None:
            # Given as text, a local path with :: in it would be taken for a chain of URLs.
            is_split = "::" in self._url and "://" not in self._url
            store = f"zarr.storage.LocalStore({self._url!r})" if is_split else repr(self._url)
            self.line("Open with", f"xarray.open_zarr({store})")
            self.line("Plot with", shlex.join(["gpuflow", "plot", self._url]))

    def detached(self, url: str, log: str) -> None:
        self.line("Log", log)
        self.line("Follow", shlex.join(["gpuflow", "status", url, "--watch"]))
        self.line("Cancel", shlex.join(["gpuflow", "cancel", url]))

    def hold_open(self, dashboard: str) -> None:
        try:
            print(f"The dashboard stays at {dashboard} until Ctrl-C", flush=True)
            while True:
                time.sleep(3600)
        except KeyboardInterrupt:
            return
