"""Time and peak memory of `gpuflow sweep` as one axis grows tenfold, and the time of --help.

    python scripts/benchmarks/scaling.py FILE AXIS COUNT [OPTIONS OF gpuflow sweep]

It reads peaks from /proc, so it needs Linux.
"""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import xarray

COMMAND = [sys.executable, "-m", "gpuflow"]


def peak_megabytes(pid: int) -> float:
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1000 if found else 0.0


def measure(file: str, axis: str, count: int, options: list[str]) -> list[float]:
    """Points, seconds, and the peaks of the driver and of the largest worker."""
    driver = worker = 0.0
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["sweep", file, "-q", "-o", folder, "--set", f"sweep.{axis}.num={count}"]
        with psutil.Popen([*COMMAND, *arguments, *options]) as process:
            while process.poll() is None:
                with suppress(psutil.Error, OSError):
                    driver = max(driver, peak_megabytes(process.pid))
                    for host in process.children():
                        worker = max([worker, *(peak_megabytes(p.pid) for p in host.children())])
                time.sleep(0.05)
        result = xarray.open_zarr(folder)
        assert (result.status == 1).all()
        return [result.status.size, result.attrs["seconds"], driver, worker]


def help_seconds() -> float:
    started = time.perf_counter()
    subprocess.run([*COMMAND, "--help"], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


def main() -> None:
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    file, axis, count, *options = sys.argv[1:]
    small, large = (measure(file, axis, factor * int(count), options) for factor in (1, 10))
    for label, a, b in zip(
        ("Points", "Seconds", "Driver, MB", "Worker, MB"), small, large, strict=True
    ):
        print(f"| {label} | {a:,.1f} | {b:,.1f} | {b / a if a else 0:.2f} |")
    print(f"gpuflow --help: {statistics.median(help_seconds() for _ in range(5)):.2f} s")


if __name__ == "__main__":
    main()
