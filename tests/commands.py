"""Running the command, in this process or as a real one."""

import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from click.testing import CliRunner

from gpuflow.cli.main import main

QUBIT = """\
workflow: floquet
parameters: {omega: 1.5, gap: 0.3}
sweep:
  bias: {start: -1, stop: 1, num: 7}
  A: {start: 0, stop: 4, num: 5}
chunks: {bias: 3, A: 2}
hamiltonian: gap*sx + (bias + A*cos(omega*t))*sz
"""


def write(text, name="case.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def command(*arguments):
    return CliRunner().invoke(main, list(arguments), catch_exceptions=False)


def sweep(text, *options):
    return command("sweep", write(text), "--cluster", "direct", "--backend", "numpy", *options)


@contextmanager
def start(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen([sys.executable, "-m", "gpuflow", *arguments], **pipes, **options)
    with process:
        try:
            yield process
            process.wait(60)
        finally:
            process.kill()


def line_starting(process, label):
    seen = []
    for line in process.stdout:
        seen.append(line)
        if line.startswith(label):
            return line.removeprefix(label).strip()
    raise AssertionError(f"no line starts with {label}: {''.join(seen)}")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def files_of(store):
    return {str(p): p.read_bytes() for p in Path(store).rglob("*") if p.is_file()}
