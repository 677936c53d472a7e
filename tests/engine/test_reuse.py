"""`--reuse`, and `gpuflow status`."""

import shutil
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from commands import QUBIT, command, files_of, status_of, sweep

from gpuflow.engine.reuse import matches
from gpuflow.engine.tasks.solving import SharedSolver

FINER = QUBIT.replace("num: 7", "num: 13").replace("stop: 4, num: 5", "stop: 6, num: 7")


@pytest.fixture
def computed(monkeypatch):
    log, compute, follow = [], SharedSolver.compute, SharedSolver.follow

    def computing(self, batch):
        log.extend(batch.points.tolist())
        return compute(self, batch)

    def following(self, lines, state):
        log.extend(lines.points.ravel().tolist())
        return follow(self, lines, state)

    monkeypatch.setattr(SharedSolver, "compute", computing)
    monkeypatch.setattr(SharedSolver, "follow", following)
    return log


def reusing(old, new, computed, *options):
    """The points that had to be computed, once the result is seen to be that of a plain run."""
    if old is not None:
        sweep(old, "-o", "old.zarr")
    status = sweep(new, "-o", "plain.zarr", "--overwrite").exit_code
    before = files_of("old.zarr")
    computed.clear()
    result = sweep(new, "--reuse", "old.zarr", *options)
    assert result.exit_code == status, result.output
    xr.testing.assert_allclose(*map(xr.open_zarr, ["case.zarr", "plain.zarr"]), atol=1e-8)
    assert files_of("old.zarr") == before
    return len(computed), result.output


def test_only_the_new_points_are_computed(computed):
    count, said = reusing(QUBIT + "save: modes", FINER + "save: modes", computed)
    assert count == 13 * 7 - 35
    assert "56 points in" in said
    assert "35 points reused" in said


def test_a_subset_in_another_order_costs_nothing(computed):
    new = QUBIT.replace("{start: 0, stop: 4, num: 5}", "[3, 1]")
    assert reusing(QUBIT, new, computed)[0] == 0
    assert xr.open_zarr("case.zarr").attrs["devices"] == xr.open_zarr("old.zarr").attrs["devices"]


def test_on_a_cluster(computed):
    assert "35 points reused" in reusing(QUBIT, FINER, computed, "--cluster=cpu", "--workers=1")[1]


def test_flagged_missing_and_damaged_points_are_not_taken(computed):
    text = QUBIT.replace("gap*sx", "gap/A*sx")
    sweep(text, "-o", "old.zarr")
    Path("old.zarr/status/c/0/1").unlink()
    Path("old.zarr/error/c/1/1").write_bytes(bytes(52))
    assert reusing(None, text, computed)[0] == 7 + 6 + 6


@pytest.mark.parametrize(("axis", "count"), [("A", 30), ("bias", 65)])
def test_tracking_takes_only_whole_unchanged_lines(computed, axis, count):
    old = QUBIT + f"track: {axis}\n"
    assert reusing(old, old.replace("num: 7", "num: 13"), computed)[0] == count


def test_the_plan_says_why_a_finer_tracked_axis_reuses_nothing():
    sweep(QUBIT + "track: A\n", "-o", "old.zarr")
    result = sweep(QUBIT + "track: A\n", "--set=sweep.A.num=9", "--reuse=old.zarr", "--dry-run")
    assert "only whole lines along A" in result.output


def test_a_tracked_line_with_a_gap_is_computed_whole_and_resumes(computed):
    old = QUBIT.replace("gap*sx", "(gap + 0*log(abs(A + bias - 5)))*sx") + "track: A\n"
    new = old.replace("num: 7", "num: 13")
    sweep(old, "-o", "old.zarr")
    Path("old.zarr/status/c/0/2").unlink()
    lines = 6 + 3 + int((xr.open_zarr("old.zarr").status[-1] != 1).any())
    assert reusing(None, new, computed)[0] == 5 * lines
    Path("case.zarr/status/c/2/2").unlink()
    assert reusing(None, new, computed)[0] == 1


@pytest.mark.parametrize(
    "text",
    ["workflow: svd\ninput: {random: [5, 2, 3]}\nsave: vectors\n", "workflow: eig\nmatrix: sx\n"],
)
def test_runs_without_axis_values(computed, text):
    assert reusing(text, text, computed)[0] == 0


@pytest.mark.parametrize(
    ("new", "old", "expected"),
    [
        (
            np.linspace(-0.3, 0.9, 13),
            np.linspace(-0.3, 0.6, 4),
            [0, -1, -1, 1, -1, -1, 2, -1, -1, 3, -1, -1, -1],
        ),
        (np.geomspace(1e-30, 1, 7), np.geomspace(1e-30, 1, 4), [0, -1, 1, -1, 2, -1, 3]),
        ([1e-20, 0.1 + 0.2, 1 + 1e-12], [0, 0.3, 1], [-1, 1, -1]),
        ([1e15, 1e15 + 1], [1e15], [0, -1]),
    ],
)
def test_values_match_only_within_rounding(new, old, expected):
    assert matches(np.array(new, float), np.array(old, float)).tolist() == expected


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (FINER.replace("0.3", "0.4"), [], "parameters.gap was 0.3 and is 0.4"),
        (FINER + "save: modes", [], "save was empty and is modes"),
        (FINER, ["--reuse", "."], "is not a gpuflow store"),
        (FINER, ["-o", "old.zarr", "--overwrite"], "overlaps the input"),
    ],
)
def test_refusals(text, options, cause):
    sweep(QUBIT, "-o", "old.zarr")
    before = files_of("old.zarr")
    result = sweep(text, "--reuse", "old.zarr", *options)
    assert (cause in result.output, result.exit_code) == (True, 2), result.output
    assert (files_of("old.zarr"), Path("case.zarr").exists()) == (before, False)


@pytest.mark.parametrize("is_large", [False, True])
def test_status_counts_from_disk(monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr("gpuflow.engine.store.chunks._MOST_BYTES_VERIFIED", 0)
    sweep(QUBIT.replace("gap*sx", "gap/A*sx").replace("omega: 1.5", "omega: 2 + bias"))
    Path("case.zarr/status/c/0/1").unlink()
    Path("case.zarr/error/c/2/2").write_bytes(b"short")
    counts = {"points": 35, "done": 28, "good": 21, "flagged": 7, "invalid": 7, "missing": 7}
    assert status_of().items() >= (counts | {"checksums_verified": not is_large}).items()
    said = command("status", "case.zarr").output
    assert "28 (80%)" in said
    assert "run the sweep again" in said


@pytest.mark.parametrize("store", ["gone.zarr", ".", "case.yaml"])
def test_status_of_something_else(store):
    sweep(QUBIT, "--dry-run")
    result = command("status", store)
    assert ("is not a gpuflow store" in result.output, result.exit_code) == (True, 2)


def test_a_dry_run_warns_of_a_small_disk(monkeypatch):
    assert "too small" not in sweep(QUBIT, "--dry-run").output
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(75))
    assert "the disk is too small for it, by 800 bytes" in sweep(QUBIT, "--dry-run").output
