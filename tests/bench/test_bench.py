"""`gpuflow bench` runs, checks its arms, and says what it left out. No time is asserted."""

import json
from pathlib import Path

import numpy as np
import pytest
from commands import command
from reference import distance

import gpuflow
from gpuflow.backends.choice import missing_for
from gpuflow.bench import NAMES
from gpuflow.bench.dynamics import floquet_peers
from gpuflow.bench.dynamics.floquet import SYSTEMS
from gpuflow.bench.harness.printing import case_text
from gpuflow.bench.harness.table import Arm, Case, Table


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_each_benchmark(name):
    result = command("bench", name, "--quick", "--json", "--plot")
    assert result.exit_code == 0, result.output
    found = json.loads(result.stdout)
    rows = [row for case in found["cases"] for row in case["rows"]]
    assert len(rows) > 1
    assert [row["arm"] for row in rows if row["seconds"] is None] == []
    assert all(
        row["fastest"] <= row["seconds"] <= row["slowest"] and row["threads"] for row in rows
    )
    assert ("cupy" in found["left_out"]) == bool(missing_for("cupy"))
    assert Path(f"bench-{name}.png").read_bytes().startswith(b"\x89PNG")


def test_the_table_has_the_hardware_and_only_the_chosen_cases():
    said = command("bench", "elementwise", "--quick", "--only", "2^12").output
    assert ("cores of" in said, "2^12 elements" in said, "2^10" in said) == (True, True, False)
    assert command("bench", "elementwise", "--quick", "--only", "nothing").exit_code == 2
    assert command("bench", "svd", "--plot", "gone/x.png").exit_code == 2


@pytest.mark.parametrize("error", [0.5, np.nan])
def test_a_wrong_result_gets_no_time(error):
    table = Table(True, (), print)
    table.run([Case("case", lambda: table.time(Arm("arm", lambda x: x, 0.1), lambda: error))])
    assert table.cases[0].rows[0].seconds is None
    assert "wrong" in case_text(table.cases[0])


@pytest.mark.parametrize(
    ("name", "point"),
    [
        ("qubit", {"omega": 1.1, "A": 3.0}),
        ("general", {"phase": 0.4, "twist": 0.1, "A": 1.0}),
        ("chain", {"omega": 11.0, "A": 1.0}),
        ("readout", {"f": 7.2, "amp": 0.04}),
        ("coupler", {"f": 0.85, "delta": 0.1}),
        ("charge", {"ng": 0.1, "f": 8.0, "amp": 0.5}),
        ("fluxonium", {"flux": 0.47, "amp": 0.04}),
        ("nv", {"B": 950.0, "A": 50.0}),
        ("damped-transmon", {"amp": 0.09, "omega": 33.0}),
        ("graphene", {"A": 1.5, "k1": 1.0, "k2": 2.5}),
        ("open-qubit", {"bias": 1.0, "A": 3.0}),
        ("open-kerr", {"omega": 1.1, "F": 0.05}),
    ],
)
def test_the_peers_solve_the_same_systems(name, point):
    changes = {f"sweep.{axis}": [value] for axis, value in point.items()}
    result = gpuflow.sweep(SYSTEMS / f"{name}.yaml", set=changes, cluster="direct", backend="numpy")
    period = floquet_peers.period_of(name, point)
    ours = (
        result.multiplier if "multiplier" in result else np.exp(-1j * period * result.quasienergy)
    )
    found = [floquet_peers.by_scipy(name, point)[1]]
    if name in ("transmon", "qubit"):
        found.append(floquet_peers.by_arrays(name, [point], np)[1][0])
    for values in found:
        assert distance(values, ours.values.ravel()) < 1e-5
