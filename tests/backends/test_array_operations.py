"""The table of array operations that a first run compiles side by side."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

FILL_THE_CACHE = """
from gpuflow.backends.choice import open_backend
open_backend("cupy").warm_up()
"""


def test_every_operation_in_the_table_runs():
    from gpuflow.backends.cuda import array_operations

    lines = array_operations.TABLE.read_text().splitlines()
    assert len(lines) == len(set(lines)) > 0
    for line in lines:
        array_operations.try_out(line)


def test_the_table_leaves_little_for_the_example_to_compile():
    def kernels_after(*arguments):
        cache = {"CUPY_CACHE_DIR": str(Path("cache").absolute())}
        subprocess.run([sys.executable, *arguments], env=os.environ | cache, check=True)
        return len(list(Path("cache").glob("*.cubin")))

    ahead = kernels_after("-c", FILL_THE_CACHE)
    if not ahead:
        pytest.skip("there are too few cores to compile side by side")
    example = Path(__file__).parents[2] / "workflows/floquet.yaml"
    assert kernels_after("-m", "gpuflow", "sweep", example, "--cluster", "direct") < 1.1 * ahead
