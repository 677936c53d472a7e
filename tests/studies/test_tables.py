"""An axis over the rows of a table."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from commands import sweep, write

import gpuflow
from gpuflow import WorkflowError

CLEAN = "run,a,g (GHz)\nr0,0.3,4\nr1,1.5,2\nr2,-1,0.25\n"
LEVELS = np.hypot([0.3, 1.5, -1], [4, 2, 0.25])
FILE = (
    "workflow: eig\nstructure: hermitian\nsweep: {row: {table: t.csv}}\nmatrix: a*sx + g_GHz*sz\n"
)


def of(table, matrix="a*sx + g_GHz*sz", columns=None, **keys):
    table = write(table, "t.csv") if isinstance(table, str | bytes) else table
    axis = {"row": {"table": table, "columns": columns}}
    workflow = {"workflow": "eig", "structure": "hermitian", "sweep": axis, "matrix": matrix}
    return gpuflow.sweep(workflow | keys, cluster="direct", backend="numpy", quiet=True)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n") + ";;\r\n",
        CLEAN.replace(",", "\t").replace("\n", "\r"),
        CLEAN.replace(",", " , ").replace("-1", "\N{MINUS SIGN}1"),
        "# by hand, today\n\n,,\n" + CLEAN.replace("4\n", "4  # again\n\n# lunch\n"),
        CLEAN.replace("g (GHz)", '"g (GHz)"').replace("\n", ",\n"),
        "," + CLEAN.replace("\nr", "\n7,r"),
    ],
)
def test_a_table_as_people_save_it(saved):
    result = of(saved)
    np.testing.assert_allclose(result.eigenvalue[:, 1], LEVELS, rtol=1e-14)
    assert (result.run.values.tolist(), result.row.values.tolist()) == (
        ["r0", "r1", "r2"],
        [0, 1, 2],
    )
    assert result.g_GHz.long_name == "g (GHz)"


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (CLEAN.replace(",", ";").replace(".", ","), "decimal points"),
        (CLEAN.replace(".", ","), "decimal points"),
        ("Measured lines\n" + CLEAN, "title"),
        ("Measured lines,,\n" + CLEAN, "title"),
        (CLEAN.replace("\nr0", "\n-,V,GHz\nr0"), "a row of units"),
        ("# a,g\n1,2\n3,4\n", "first row must name the columns"),
        (CLEAN.replace("run", "a"), "two columns are called 'a'"),
        (CLEAN.replace(",", " "), "commas, semicolons or tabs"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.replace("run,a", "a,run"), "'a' holds text, such as 'r0'"),
        (CLEAN.replace("run", "error"), "'error' is a result"),
        (CLEAN + "Total,0.8,6.25\n", "last row, 'Total', is no point"),
        ("run,a,g\n", "no rows"),
        ("", "is empty"),
    ],
)
def test_a_table_that_cannot_be_understood_is_refused_with_the_cause(saved, cause):
    with pytest.raises(WorkflowError, match=cause):
        of(saved)


@pytest.mark.parametrize("cell", ["", "n/a", "#N/A", "#DIV/0!", "inf"])
def test_only_a_row_that_lacks_a_number_which_is_used_is_invalid(cell):
    result = of(f"a,g,other\n{cell},1,1\n3,4,{cell}\n", "a*sx + g*sz", parameters={"b": "2*a"})
    assert result.status.values.tolist() == [3, 1]
    np.testing.assert_allclose(result.eigenvalue[:, 1], [np.nan, 5])
    np.testing.assert_array_equal(result.b, [np.nan, 6])


@pytest.mark.parametrize("kind", [dict, pd.DataFrame])
def test_a_table_from_python_with_chosen_columns(kind):
    table = kind({"x 1": np.array([3.0, 5]), "y": [4, 12], "t": ["a", "b"]})
    result = of(table, "u*sx + v*sz", {"u": "x 1", "v": "y"}, output="t.zarr")
    np.testing.assert_allclose(result.eigenvalue[:, 1], [5, 13])
    assert set(result.coords) == {"row", "u", "v"}
    with pytest.raises(WorkflowError, match="no column 'x1'; did you mean 'x 1'"):
        of(table, "u*sx", {"u": "x1"})


def test_a_function_gets_a_row_as_it_is_written():
    @gpuflow.workload(outputs={"y": ()}, batched=False)
    def repeated(word, times, x):
        return {"y": len(word * times) + x}

    axis = {"row": {"table": write("word,times,x\nab,2,0.5\nc,3,\n", "t.csv")}}
    result = gpuflow.sweep({"workflow": repeated, "sweep": axis}, cluster="direct", quiet=True)
    np.testing.assert_array_equal(result.y, [4.5, np.nan])


def test_the_contents_are_part_of_the_run_and_its_rows_can_be_reused():
    write(CLEAN, "t.csv")
    assert sweep(FILE).exit_code == 0
    write(CLEAN.replace(",", ";"), "t.csv")
    assert "nothing left" in sweep(FILE).output
    write("run,a,g (GHz)\nnew,3,4\nrenamed,-1,0.25\nr0,0.3,4\n", "t.csv")
    assert "sweep.row.columns.a differs" in sweep(FILE).output
    assert "2 points reused" in sweep(FILE, "-o", "b.zarr", "--reuse", "case.zarr").output
    np.testing.assert_allclose(xr.open_zarr("b.zarr").eigenvalue[:, 1], [5, *LEVELS[[2, 0]]])


@pytest.mark.parametrize("last", ["1", "n/a", "1_2"])
def test_every_digit_of_a_number_is_read(last):
    cells = ["0.000000000000000000123", "0.00000000000001234567", "-.5E+1"]
    cells += map(repr, np.random.default_rng(0).normal(size=30).tolist())
    result = of("\n".join(["a", *cells, last]), "a*sz")
    assert result.a.values[:-1].tolist() == list(map(float, cells))
    assert np.isnan(result.a[-1]) == (last != "1")
