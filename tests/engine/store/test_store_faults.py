"""Ways in which a store could come to hold wrong numbers, or lose finished ones."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr
from commands import command, files_of, status_of, sweep
from zarr.storage import LocalStore

from gpuflow.engine.store import lease
from gpuflow.engine.store.location import Location
from gpuflow.engine.tasks.runner import Runner

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
SMALL = """\
workflow: eig
structure: hermitian
parameters: {d: 1}
sweep: {x: {start: 0, stop: 1, num: 40}}
matrix: d*sx + x*sz
chunks: {x: 10}
"""


def assert_right(store="case.zarr", d=1):
    result = xr.open_zarr(store).load()
    assert (result.status == 1).all()
    np.testing.assert_allclose(result.eigenvalue[:, 1], np.hypot(d, result.x), atol=1e-14)


def without_chunk(number, store="case.zarr"):
    for name in (f"status/c/{number}", f"eigenvalue/c/{number}/0"):
        Path(store, name).unlink()


@pytest.fixture
def after_first_write(monkeypatch):
    """Takes a function to call once, when a run has stored its first chunk."""
    pending, count = [], Runner._count

    def counted(self, *arguments, **options):
        count(self, *arguments, **options)
        if pending:
            pending.pop()()

    monkeypatch.setattr(Runner, "_count", counted)
    monkeypatch.setattr("gpuflow.engine.tasks.runner.batch_points", lambda *_: 1)
    return pending.append


def save(name, stack):
    if name.endswith(".npy"):
        np.save("new.npy", stack)
        os.replace("new.npy", name)
    elif name == "array.zarr":
        zarr.create_array(LocalStore(name), data=stack, chunks=(2, 3, 3), overwrite=True)
    else:
        data = xr.Dataset({"a": (("batch", "y", "x"), stack)}).chunk(batch=2)
        data.to_zarr(LocalStore(name), mode="w", consolidated=False)


@pytest.mark.parametrize("name", ["x.npy", "array.zarr", "group.zarr"])
def test_an_input_that_changes_during_a_run_is_not_mixed_in(after_first_write, name):
    stack = np.random.default_rng(0).standard_normal((8, 3, 3))
    text = f"workflow: svd\ninput: {name}\nchunks: {{batch: 2}}\n"
    save(name, stack)
    after_first_write(lambda: save(name, 2 * stack))
    result = sweep(text)
    assert (result.exit_code, "has changed since the run began" in result.output) == (1, True)
    assert f"{status_of()['missing']} of 8 points were not computed" in result.output
    save(name, stack)
    after_first_write(lambda: save(name, stack))  # the same contents are no change
    assert sweep(text).exit_code == 0
    np.testing.assert_allclose(xr.open_zarr("case.zarr").singular_value, np.linalg.svdvals(stack))


def test_a_source_that_is_replaced_is_not_reused(after_first_write):
    assert sweep(SMALL, "-o", "old.zarr").exit_code == 0
    assert sweep(SMALL, "-o", "other.zarr", "--set", "parameters.d=2").exit_code == 0
    after_first_write(lambda: shutil.copytree("other.zarr", "old.zarr", dirs_exist_ok=True))
    assert "was replaced while" in sweep(SMALL, "--reuse", "old.zarr").output
    assert sweep(SMALL).exit_code == 0
    assert_right()


SEEDED = {
    "parameters: {seed: %d}\nmatrix: diag(uniform(0, 1, 2, seed))": "matrix",
    "matrix: uniform_matrix(2, [1, %d])": "matrix",
    "sweep: {seed: [%d]}\nmatrix: uniform_matrix(2, seed)": "sweep.seed",
}


@pytest.mark.parametrize(("lines", "key"), SEEDED.items())
def test_every_digit_of_a_seed_counts(lines, key):
    text, seed = f"workflow: svd\n{lines}\n", 1798230000123456
    assert sweep(text % seed).exit_code == 0
    assert "nothing left to compute" in sweep(text % seed).output
    other = sweep(text % (seed + 1))
    assert (other.exit_code, key in other.output) == (2, True)


def test_a_double_colon_in_a_path_is_only_a_name(monkeypatch):
    Path("run::1").mkdir()
    monkeypatch.chdir("run::1")
    for name in ("x.npy", "array.zarr", "group.zarr"):
        for scale, status in ((1, 0), (2, 2)):
            save(name, scale * np.ones((2, 3, 3)))
            assert sweep(f"workflow: svd\ninput: {name}\n", "-o", f"{name}.out").exit_code == status
    assert command("plot", "x.npy.out").exit_code == 0


def test_a_run_that_was_taken_over_can_change_nothing(monkeypatch):
    assert sweep(SMALL).exit_code == 0
    url = str(Path("case.zarr").resolve())
    with lease.hold(url, "stopped") as stopped:
        monkeypatch.setattr(lease, "_is_alive", lambda claim: False)
        assert sweep(SMALL, "--overwrite", "--set", "parameters.d=2").exit_code == 0
        before = files_of("case.zarr")
        with pytest.raises(FileNotFoundError):
            stopped.replace("eigenvalue/c/0/0", b"stale")
        with pytest.raises(FileNotFoundError):
            stopped.remove_file("eigenvalue/c/0/0")
        with pytest.raises(FileNotFoundError):
            stopped.remove("eigenvalue")
    assert files_of("case.zarr") == before
    assert_right(d=2)


def test_a_variable_appended_with_xarray_leaves_the_store_ours():
    assert sweep(SMALL).exit_code == 0
    top = xr.open_zarr("case.zarr").eigenvalue.max("level")
    xr.Dataset({"top": top}, attrs={"note": "mine"}).to_zarr("case.zarr", mode="a")
    without_chunk(3)
    assert status_of()["missing"] == 10
    assert command("plot", "case.zarr").exit_code == 0
    assert "30 points reused" in sweep(SMALL, "--reuse", "case.zarr", "-o", "new.zarr").output
    assert "30 points kept" in sweep(SMALL).output
    assert_right()
    result = xr.open_zarr("case.zarr")
    assert ("top" in result, result.note, result.format_version) == (True, "mine", 1)


@pytest.mark.parametrize(
    "contents", [None, b"", b"\0" * 99, b"[]", b'{"a": 1}', "status/zarr.json"]
)
@pytest.mark.parametrize("name", ["zarr.json", "eigenvalue/zarr.json", "x/zarr.json"])
def test_damaged_metadata_is_mended_and_nothing_computed_again(name, contents):
    assert sweep(SMALL).exit_code == 0
    if isinstance(contents, str):
        contents = Path("case.zarr", contents).read_bytes()
    Path("case.zarr", name).unlink()
    if contents is not None:
        Path("case.zarr", name).write_bytes(contents)
    assert command("status", "case.zarr").exit_code in (0, 2)
    assert "nothing left to compute" in sweep(SMALL).output
    assert_right()
    assert xr.open_zarr("case.zarr", consolidated=False).eigenvalue.shape == (40, 2)


def test_the_root_of_another_run_is_not_believed():
    other = ("--set", "parameters.d=2")
    assert sweep(SMALL).exit_code == sweep(SMALL, "-o", "other.zarr", *other).exit_code == 0
    shutil.copy("other.zarr/zarr.json", "case.zarr/zarr.json")
    assert "attributes of another run" in sweep(SMALL, *other).output
    assert sweep(SMALL, *other, "--overwrite").exit_code == 0
    assert_right(d=2)


COPIES = {
    "codecs": lambda data: data.drop_encoding(),
    "chunks": lambda data: data.drop_encoding().chunk(x=7),
    "order": lambda data: data.isel(x=slice(None, None, -1)).load(),
    "length": lambda data: data.isel(x=slice(35)).load(),
}


@pytest.mark.parametrize("consolidated", [True, False])
@pytest.mark.parametrize("change", COPIES)
def test_a_rewritten_copy_is_not_resumed_but_can_be_reused(change, consolidated):
    assert sweep(SMALL).exit_code == 0
    without_chunk(3)
    COPIES[change](xr.open_zarr("case.zarr")).to_zarr("copy.zarr", consolidated=consolidated)
    before = files_of("copy.zarr")
    result = sweep(SMALL, "-o", "copy.zarr")
    assert (result.exit_code, "--reuse" in result.output) == (2, True)
    assert files_of("copy.zarr") == before
    assert status_of("copy.zarr")["good"] == 30
    assert "30 points reused" in sweep(SMALL, "-o", "new.zarr", "--reuse", "copy.zarr").output
    assert_right("new.zarr")


def test_a_faithful_copy_is_resumed():
    assert sweep(SMALL).exit_code == 0
    without_chunk(3)
    xr.open_zarr("case.zarr").to_zarr("copy.zarr")
    assert "30 points kept" in sweep(SMALL, "-o", "copy.zarr").output
    assert_right("copy.zarr")


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_run_that_succeeds_has_synced_every_file_and_folder(monkeypatch, is_resumed):
    np.save("a.npy", np.ones((6, 2, 2)))
    text, synced = "workflow: svd\ninput: a.npy\nchunks: {batch: 2}\n", set()
    if is_resumed:  # the run before may have been killed with its chunks still in memory
        sweep(text)
        Path("case.zarr/status/c/2").unlink()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    assert sweep(text).exit_code == 0
    paths = [Path(), Path("case.zarr"), *Path("case.zarr").rglob("*")]
    assert [path for path in paths if path.stat().st_ino not in synced] == []


def test_a_disk_that_cannot_sync_fails_the_run(monkeypatch):
    def sync(self, name):
        if "eigenvalue/c/2/" in name:
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(Location, "sync", sync)
    result = sweep(SMALL)
    assert (result.exit_code, "Input/output error" in result.output) == (1, True)
