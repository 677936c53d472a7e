"""Kills workers, schedulers and drivers at seeded random moments, and checks the store each time.

Runs have one worker or two. Some lose all at once, and one workflow has a point that crashes them.

After each kill, every point that is marked done must equal that of an undisturbed run, no point
that was done may be missing, and `status` must say truly how the run ended.
"""

import argparse
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import psutil
import xarray as xr
from commands import (
    ANY_PORT,
    assert_all_end,
    driver_of,
    sweep,
    wait_until,
    with_fault,
    write,
    written,
)

import gpuflow

PLUGIN = """
import os, gpuflow

@gpuflow.workload(outputs={"root": ()})
def roots(x, xp):
    if (x == float(os.environ.get("CRASH_AT", "nan"))).any():
        os.abort()
    return {"root": xp.sqrt(x)}
"""
DRIVE = "parameters: {omega: 1.5}\nhamiltonian: 0.3*sx + (bias + A*cos(omega*t))*sz\n"
GRID = "sweep: {bias: {start: -1, stop: 1, num: 8}, A: {start: 0, stop: 4, num: 80}}\n"
GRID += "chunks: {bias: 1, A: 4}\n"
STACK = "{random: [640, 16, 16], seed: 1}"
WORKFLOWS = {
    "tracked floquet": f"workflow: floquet\n{DRIVE}{GRID}track: A\nexpect: {{z: sz}}\n",
    "svd": f"workflow: svd\ninput: {STACK}\nchunks: {{batch: 4}}\n",
    "floquet": f"workflow: floquet\n{DRIVE}{GRID}",
    "own function": "workflow: roots\nsweep: {x: {start: -1, stop: 9, num: 640}}\nchunks: {x: 4}\n",
    "crashing point": "workflow: roots\nsweep: {x: range(640)}\nchunks: {x: 4}\n",
    "evolve": f"workflow: evolve\n{DRIVE}{GRID}initial: ket(2, 0)\nperiods: 3\nexpect: {{z: sz}}\n",
    "eig": f"workflow: eig\ninput: {STACK}\nchunks: {{batch: 4}}\n",
    "attention": f"workflow: attention\nq: {STACK}\nk: {STACK}\nv: {STACK}\nchunks: {{batch: 4}}\n",
    "masked_matmul": f"workflow: masked_matmul\na: {STACK}\nb: {STACK}\nchunks: {{batch: 4}}\n",
}
VICTIMS = ("worker", "all workers", "scheduler", "driver")
ROUNDING = 1e-7  # two runs cut their batches differently, and each is within its tolerance


class Soak:
    """One workflow's store, from its first run to its last."""

    def __init__(self, text, chance):
        self.chance, self.command, self.driver, self.done = chance, None, None, None
        self.crashes = {"CRASH_AT": str(chance.randrange(8, 632))} if "range(640)" in text else {}
        self.runs = 0
        self.options = ["--plugin", write(PLUGIN, "mine.py")]
        shutil.rmtree("case.zarr", ignore_errors=True)
        result = sweep(text, *self.options, "-o", "undisturbed.zarr", "--overwrite")
        assert result.exit_code in (0, 3), result.output
        self.expected = xr.load_dataset("undisturbed.zarr", engine="zarr")

    def start(self):
        self.is_detached = self.chance.random() < 0.5
        self.runs += 1
        cluster = ["--cluster=cpu", f"--workers={self.chance.choice([1, 2])}", *ANY_PORT]
        cluster += ["--detach"] * self.is_detached
        self.command = subprocess.Popen(
            [sys.executable, "-m", "gpuflow", "sweep", "case.yaml", "-q", *self.options, *cluster],
            env=os.environ | with_fault("is slow") | self.crashes,
            stdout=subprocess.DEVNULL,
            stderr=Path("errors.txt").open("w"),  # noqa: SIM115
        )
        self.driver = None
        while self.driver is None and self.command.poll() is None:
            time.sleep(0.02)
            # The lock may be missing, still empty, or that of a dead run.
            with suppress(TypeError, KeyError, psutil.NoSuchProcess):
                self.driver = driver_of()

    def is_running(self):
        with suppress(psutil.NoSuchProcess):
            return self.driver is not None and self.driver.status() != psutil.STATUS_ZOMBIE
        return False

    def processes(self, victim):
        """The scheduler is the driver's child. Its fork server's children are the workers."""
        with suppress(psutil.NoSuchProcess):
            hosts = self.driver.children()
            servers = [x for host in hosts for x in host.children()]
            workers = [x for server in servers for x in server.children()]
            return {"driver": [self.driver], "scheduler": hosts}.get(victim, workers)
        return []

    def kill(self, victim):
        """False if the run finished first."""
        if not self.is_running():
            self.start()
            if victim == "driver" and self.chance.random() < 0.3:  # while the store is being made
                wait_until(lambda: Path("case.zarr/status").exists() or not self.is_running())
                return self.kill_now(victim)
        before = written()
        wait_until(lambda: written() > before or not self.is_running())
        time.sleep(self.chance.uniform(0, 0.1))
        return self.kill_now(victim)

    def kill_now(self, victim):
        try:
            targets, family = self.processes(victim), self.driver.children(True)
            chosen = self.chance.choice(targets)
            for target in targets if victim == "all workers" else [chosen]:
                target.send_signal(signal.SIGKILL)
        except (IndexError, psutil.NoSuchProcess):
            return False
        if victim in ("driver", "scheduler"):
            assert_all_end(family)
        ending = {"driver": "dead", "scheduler": None if self.is_detached else "failed"}.get(victim)
        if ending:
            wait_until(lambda: not self.is_running())
            self.command.wait()
            assert gpuflow.status("case.zarr")["state"] in (
                ending,
                "finished",
                *["failed"] * bool(self.crashes),
            )
        self.check()
        return True

    def check(self):
        try:
            found = xr.open_zarr("case.zarr", chunks=None)
            status = found.status.load()  # before the results, which a live run writes first
        except (AttributeError, FileNotFoundError):
            assert self.done is None, "the store is lost"
            return
        done = status != 0
        assert self.done is None or not (self.done & ~done).any(), "finished points are lost"
        self.done = done
        for name, expected in self.expected.data_vars.items():
            if set(done.dims) <= set(expected.dims):
                values, right = found[name].where(done), expected.where(done)
                np.testing.assert_allclose(values, right, atol=ROUNDING, err_msg=name)

    def finish(self):
        """The run that has met the kills must end well by itself."""
        if not self.is_running():
            self.start()
        wait_until(lambda: not self.is_running())
        self.command.wait()
        status = gpuflow.status("case.zarr")
        if self.crashes:
            assert (status["state"], status["missing"]) == ("failed", 4), status
            self.crashes = {}
            return self.finish()
        assert status["state"] == "finished", (status, Path("errors.txt").read_text())
        self.check()
        assert self.done.all()
        assert [*Path("case.zarr").rglob("*.partial"), *Path("case.zarr").glob(".*")] == []
        return None

    def end(self):
        if self.is_running():
            self.driver.kill()


def run(runs, seed, most_for_a_store=12, tell=print):
    """Until so many runs have been started. Returns the kills of each victim, and the runs."""
    chance, made, names = random.Random(seed), Counter(), list(WORKFLOWS)
    victims, started = [], 0
    while started < runs:
        names.append(name := names.pop(0))
        soak, before = Soak(WORKFLOWS[name], chance), made.total()
        try:
            while made.total() < before + most_for_a_store:
                victims = victims or chance.sample(VICTIMS, len(VICTIMS))
                if not soak.kill(victims[-1]):
                    break
                made[victims.pop()] += 1
                if soak.done is not None and soak.done.all():
                    break
            soak.finish()
        finally:
            soak.end()
        started += soak.runs
        tell(f"{name}: {soak.runs} runs, {made.total() - before} kills, and the result is right")
    return made, started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    given, began = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        counts, total = run(given.runs, given.seed, tell=lambda text: print(text, flush=True))
    parts = ", ".join(f"{victim}: {counts[victim]}" for victim in VICTIMS)
    minutes = (time.monotonic() - began) / 60
    print(f"{total} runs and {counts.total()} kills ({parts}) in {minutes:.0f} min")
    print("None hung, and nothing was lost or wrongly marked")
