"""Stores of earlier releases all open. They resume unless a mended fault may have spoilt them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from commands import as_revision, command, files_of, status_of, sweep


@pytest.fixture
def stores():
    shutil.copytree(Path(__file__).parent / "stores", ".", dirs_exist_ok=True)


def load(store="case.zarr"):
    return xr.open_zarr(store).load()


def test_a_finished_store_in_format_1_opens_whole(stores):
    text, before = Path("format-1-finished.yaml").read_text(), files_of("format-1-finished.zarr")
    assert (
        "masks were recorded in another way" in sweep(text, "-o", "format-1-finished.zarr").output
    )
    assert status_of("format-1-finished.zarr")["good"] == 3
    assert files_of("format-1-finished.zarr") == before
    sweep(text)
    xr.testing.assert_allclose(load("format-1-finished.zarr"), load(), atol=1e-5)


def test_a_store_that_may_be_spoilt_opens_whole_and_is_left_alone(stores):
    text, before = Path("format-1.yaml").read_text(), files_of("format-1.zarr")
    refused = sweep(text, "-o", "format-1.zarr")
    assert (refused.exit_code, "further off than its error" in refused.output) == (2, True)
    assert files_of("format-1.zarr") == before
    assert status_of("format-1.zarr")["good"] == 4
    assert command("plot", "format-1.zarr", "--select", "sample=0").exit_code == 0
    sweep(text)
    xr.testing.assert_allclose(
        *(load(x).isel(f=[0, 1]) for x in ("format-1.zarr", "case.zarr")), atol=1e-7
    )


def test_a_store_without_a_newer_result_resumes_and_is_reused(stores):
    text = Path("revision-2.yaml").read_text()
    assert sweep(text, "--reuse", "revision-2.zarr").exit_code == 0
    assert load().error.isnull().values.tolist() == [True, True, False, False]
    assert "2 points kept" in sweep(text, "-o", "revision-2.zarr").output
    for result in (load(), load("revision-2.zarr")):
        np.testing.assert_allclose(result.eigenvalue[:, 1], np.hypot(1, result.x))
    assert "nothing left to compute" in sweep(text, "-o", "revision-2.zarr").output


QUBIT = "parameters: {omega: 1.3}\nhamiltonian: sz + x*cos(omega*t)*sx\n"
FLOQUET, EVOLVE = f"floquet\n{QUBIT}", f"evolve\n{QUBIT}initial: [1, 0]\nperiods: 2\n"
HERMITIAN = "eig\nstructure: hermitian\n"
FERMIONS = f"{HERMITIAN}matrix: sum((x + i^2)*dag(fermion(i, 3))*fermion(i, 3) for i in range(3))\n"
CAVITY = "evolve\nparameters: {T: 1}\nhamiltonian: x*number(8) + destroy(8) + dag(destroy(8))\n"
CAVITY += "initial: ket(8, 0)\nperiods: 0\nsave: state\n"
# The store's revision, its workflow, and what the refusal names.
EARLIER = [
    (1, FLOQUET, "further off than its error"),
    (1, f"{HERMITIAN}matrix: inv(sx + x*sz)", "inverse"),
    (1, f"{HERMITIAN}matrix: sx + x*sz", None),
    (2, f"{HERMITIAN}matrix: inv(sx + x*sz)", None),
    (2, FLOQUET, None),
    (2, f"{FLOQUET}save: propagator", None),
    (2, f"{FLOQUET}average: {{z: sz}}", "close or degenerate"),
    (2, f"{FLOQUET}track: x", "close or degenerate"),
    (2, f"{FLOQUET}baths: [{{operator: sx, spectrum: 1e-4}}]", "far sidebands"),
    (2, f"{FLOQUET}collapse: [sm]", "slow decay"),
    (2, FLOQUET.replace("hamiltonian", "generator"), "non-normal"),
    (2, FLOQUET.replace("cos(omega*t)", "abs(sin(omega*t/2))"), "two periods"),
    (2, f"{EVOLVE}expect: {{z: cos(omega*t)*sz}}", None),
    (2, f"{EVOLVE}expect: {{z: cos(t)*sz}}", "t in expect"),
    (2, CAVITY, "last level"),
    (2, "eig\nmatrix: sx + x*sp", "non-normal"),
    (2, f"{HERMITIAN}matrix: lowest(diag([x, 3, 4]), 2)", "cut through"),
    (2, f"{HERMITIAN}matrix: x*lowest(diag([2, 3, 4]), 2)", None),
    (2, f"{HERMITIAN}matrix: in_eigenbasis(sx, x*sz, 2)\ntrack: x", "swap levels"),
    (2, f"{FERMIONS}dims: [2, 2, 2]\nentanglement: {{s: [0, 2]}}", "exchange signs"),
    (2, f"{FERMIONS}expect: {{r: reflection(3)}}", "exchange signs"),
    (2, FERMIONS, None),
    (2, "svd\nmatrix: x*number(40)\nrank: 2\nsave: u", "repeated values"),
    (2, "svd\nmatrix: x*number(40)\nrank: 2", None),
]


@pytest.mark.parametrize(("revision", "workflow", "fault"), EARLIER)
def test_only_a_store_that_a_fault_may_have_spoilt_is_refused(revision, workflow, fault):
    text = f"sweep: {{x: [0.5, 1]}}\nworkflow: {workflow}\n"
    assert sweep(text).exit_code == 0
    as_revision(revision)
    for options in ([], ["--reuse", "case.zarr", "-o", "new.zarr"]):
        result = sweep(text, *options)
        assert result.exit_code == (2 if fault else 0), result.output
        assert not fault or (fault in result.output and "--overwrite" in result.output)
    assert sweep(text, "--overwrite").exit_code == 0
    assert "nothing left to compute" in sweep(text).output
