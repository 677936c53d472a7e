"""Which changes to a user's function make another run."""

import importlib
import re
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import gpuflow
from gpuflow import WorkflowError
from gpuflow.workloads.user.fingerprint import Fingerprint
from gpuflow.workloads.user.own_files import is_installed

PLUGIN = """
import dataclasses, functools
import numpy as np
import gpuflow
import beside

SCALE, TABLE, OPTIONS, UNUSED = 2.0, np.arange(3.0), {"shift": 1, "kinds": {"a", "b", "c"}}, 5

@dataclasses.dataclass
class Model:
    power: int
    def at(self, x):
        return x**self.power

MODEL = Model(2)

@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

def make(offset):
    @gpuflow.workload(outputs={"y": []})
    def mine(x, factor=3):
        "What it does."
        import late
        y = SCALE * np.sin(x) + TABLE.sum(initial=0) + OPTIONS["shift"] + MODEL.at(x)  # a comment
        return {"y": y + fibonacci(6) + beside.helper(x) + late.LATE + offset * factor}
    return mine

mine = make(7)
"""
FILES = {
    "plugin.py": PLUGIN,
    "beside.py": "SLOPE = 11\ndef helper(x):\n    return SLOPE * abs(x)\ndef other():\n    return 13\n",
    "late.py": "LATE = 17\n",
}


@pytest.fixture(autouse=True)
def _own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


def run(*changes, cluster="direct"):
    for name, text in FILES.items():
        for old, new in changes:
            text = text.replace(old, new)
        Path(name).write_text(text)
        sys.modules.pop(Path(name).stem, None)
    workflow = {"workflow": "mine", "sweep": {"x": [0, 1, 2]}}
    return gpuflow.sweep(
        workflow,
        plugin="plugin.py",
        output="out.zarr",
        cluster=cluster,
        backend="numpy",
        quiet=True,
    )


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("np.sin", "np.cos", "the code of mine"),
        ("initial=0", "axis=0", "the code of mine"),
        ("factor=3", "factor=4", "the code of mine"),
        ("= 2.0,", "= 2.5,", "SCALE"),
        ("arange(3.0)", "arange(4.0)", "TABLE"),
        ('"shift": 1', '"shift": 2', "OPTIONS"),
        ("Model(2)", "Model(3)", "MODEL"),
        ("x**self", "x*self", "the code of at"),
        ("n < 2", "n < 3", "the code of fibonacci"),
        ("make(7)", "make(8)", "offset in mine"),
        ("abs(x)", "x", "the code of helper"),
        ("= 11", "= 12", "beside.SLOPE"),
        ("return 13", "return 14", "the module beside"),
        ("= 17", "= 18", "the module late"),
    ],
)
def test_a_change_is_refused_by_name(old, new, named):
    run()
    with pytest.raises(WorkflowError, match=f"holds a different run: {named} differs; "):
        run((old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("a comment", "another\n\n"),
        ('"What it does."', ""),
        ("import gpuflow", "\n\nimport gpuflow"),
        ("}, 5", "}, 6"),
        ("def other():", "# It is not used.\ndef other():\n    'Nor this.'"),
        ('{"a", "b", "c"}', '{"c", "b", "a"}'),
    ],
)
def test_what_cannot_change_a_result_is_no_change(old, new):
    first = run().y.values
    assert (run((old, new)).y.values == first).all()


def test_the_refusal_says_how_to_keep_the_finished_points():
    first = run().y.values
    with pytest.raises(WorkflowError) as refused:
        run(edit := ("np.sin", "np.cos"))
    (version,) = re.findall(r'version="\w+"', str(refused.value))
    assert (run(edit, ("[]})", f"[]}}, {version})")).y.values == first).all()
    with pytest.raises(WorkflowError, match=r"version was \w+ and is 2"):
        run(("[]})", "[]}, version=2)"))


def run_plugin(value, setup="", files=None, **options):
    text = (
        f"import gpuflow, os, numpy as np\n{setup}\n@gpuflow.workload({{'y': []}}, batched=False)\n"
    )
    for name, contents in {
        "p.py": text + f"def f(x, k): return {{'y': {value}}}",
        **(files or {}),
    }.items():
        Path(name).write_text(contents)
    workflow = {"workflow": "f", "sweep": {"x": [0, 1, 2, 3]}, "parameters": {"k": 1}}
    options = {"output": "out.zarr", "cluster": "direct", "quiet": True} | options
    return gpuflow.sweep(workflow, plugin="p.py", backend="numpy", **options)


AGAIN = pytest.mark.parametrize("again", [{}, {"output": "new.zarr", "reuse": "out.zarr"}])


@AGAIN
@pytest.mark.parametrize(
    ("value", "setup", "name", "named"),
    [
        ("getattr(gains, 'G') * x", "import gains", "gains.py", "the module gains differs"),
        ("gains.table.get('G') * x", "import gains", "deep.py", "differs"),
        ("0 * len(open('g.txt').read())", "", "g.txt", "the data file g.txt differs"),
        ("0 * x", "open('g.txt').close()", "g.txt", "the data file g.txt differs"),
        ("__import__('deep').G * x", "", "deep.py", r"at x = \d, y was \d.0 and is now"),
        ("x and float(open('g.txt').read()[3:])", "", "g.txt", "y was 2.0 and is now 3.0"),
    ],
)
def test_a_change_to_what_it_reads_is_refused(value, setup, name, named, again):
    gains = "import deep\nG = 2\ntable = {'G': deep.G}"
    files = {"gains.py": gains, "deep.py": "G = 2", "g.txt": "G = 2"}
    for attempt in (files, files, files | {name: files[name].replace("2", "3")}):
        for module in ("gains", "deep"):
            sys.modules.pop(module, None)
        if attempt is files:
            run_plugin(value, setup, files)
    with pytest.raises(WorkflowError, match=named):
        run_plugin(value, setup, attempt, **again)


@AGAIN
def test_a_variable_of_the_environment_is_seen_in_the_results(monkeypatch, again):
    monkeypatch.setenv("GAIN", "2")
    run_plugin(value := "x * float(os.environ['GAIN'])")
    monkeypatch.setenv("GAIN", "2.000001")
    with pytest.raises(WorkflowError, match=r'y was .* and is now .* version="\w+"'):
        run_plugin(value, **again)


@AGAIN
def test_a_whole_number_made_real_is_another_run(again):
    run_plugin("k")
    with pytest.raises(WorkflowError, match=r"parameters\.k as int or float differs"):
        run_plugin("k", set={"parameters.k": 1.0}, **again)


def test_a_generated_formula_counts():
    pytest.importorskip("sympy")
    setup = "import sympy\ng = sympy.lambdify('x', sympy.sympify('{}*x'))".format
    run_plugin("0 * g(x)", setup(2))
    run_plugin("0 * g(x)", setup(2))
    with pytest.raises(WorkflowError, match="the code of _lambdifygenerated differs"):
        run_plugin("0 * g(x)", setup(3))


def test_swapped_lambdas_are_another_function():
    f, g = (lambda x: x), (lambda x: -x)
    assert Fingerprint([f, g, f]).digest != Fingerprint([f, g, g]).digest


@pytest.mark.parametrize("value", ["np.random.default_rng().random()", "np.random.rand() < 0.5"])
def test_a_random_function_resumes(value):
    np.testing.assert_array_equal(run_plugin(value).y, run_plugin(value).y)


def test_a_module_that_was_edited_since_its_import_is_refused_until_it_is_reloaded():
    value, setup = "gain(x)", "def gain(x):\n    import edited\n    return edited.G * x"
    run_plugin(value, setup, {"edited.py": "G = 2"})
    with pytest.raises(WorkflowError, match=r"edited\.py has been edited since it was imported"):
        run_plugin(value, setup, {"edited.py": "G = 30"}, overwrite=True)
    importlib.reload(sys.modules["edited"])
    assert run_plugin(value, setup, overwrite=True).y[1] == 30


def test_all_that_it_uses_reaches_a_worker():
    result = run(cluster={"kind": "cpu", "workers": 1, "dashboard": "0"})
    assert result.y.values[0] == 3 + 1 + 8 + 17 + 21


def test_a_value_without_a_visible_state_needs_a_version_and_the_direct_loop():
    lock = threading.Lock()

    def locking(x):
        with lock:
            return {"y": x}

    def sweep(cluster, **options):
        function = gpuflow.workload({"y": []}, **options)(locking)
        return gpuflow.sweep(
            {"workflow": function, "sweep": {"x": [1]}}, cluster=cluster, quiet=True
        )

    with pytest.raises(WorkflowError, match="uses lock in locking, whose state cannot be recorded"):
        sweep("direct")
    with pytest.raises(WorkflowError, match="cannot be sent to a worker, since it uses lock"):
        sweep("cpu", version=1)
    assert sweep("direct", version=1).y == 1


LIBRARY_OBJECTS = """
import collections, enum, logging, sys, numpy as np, qutip, scipy.interpolate, scipy.sparse, scipy.stats, xarray
from gpuflow.workloads.user.fingerprint import Fingerprint
class Kind(enum.Enum):
    A = 1
def marks(k):
    values = [
        k * qutip.destroy(4), qutip.QobjEvo([[k * qutip.sigmax(), lambda t: t]]), k * scipy.sparse.eye(3).tocsr(),
        scipy.stats.norm(k), scipy.interpolate.CubicSpline([0, 1, 2], [0, k, 4]), xarray.DataArray([k], {"x": [0]}),
        np.random.default_rng(k), np.vectorize(lambda x: k), {"a", "b", "c", k}, (Kind.A, logging.getLogger(str(k))),
    ]
    if sys.argv[1] == "used":
        values[0].isherm, values[2].has_canonical_format, values[3].pdf(0), values[4](1)
    return [Fingerprint(lambda x=x: x).digest for x in values]
print(*marks(1), *marks(2))
"""


def test_objects_of_libraries_have_the_same_marks_in_every_process():
    pytest.importorskip("qutip")
    first, second = (
        subprocess.check_output([sys.executable, "-c", LIBRARY_OBJECTS, x]).split()
        for x in ("new", "used")
    )
    assert first == second
    assert len(set(first)) == 20


class Site:
    def __init__(self, field):
        self.field, self.neighbours = field, []


def test_objects_that_all_refer_to_each_other_are_marked():
    def digest(last_field):
        sites = [Site(field) for field in (*range(19), last_field)]
        for site in sites:
            site.neighbours += sites
        marks = Fingerprint(lambda: sites[0])
        assert not marks.unrecorded
        return marks.digest

    assert digest(1) == digest(1) != digest(2)


def test_a_library_on_the_search_path_is_not_the_users_own(tmp_path):
    record = tmp_path / "library-1.0.dist-info/RECORD"
    record.parent.mkdir()
    record.write_text("library/__init__.py,sha256=x,1\nsingle.py,sha256=x,1\n")
    paths = ["library/inner/a.py", "single.py", "site-packages/b.py", "beside.py", "own/library.py"]
    assert [is_installed(str(tmp_path / x)) for x in paths] == [True, True, True, False, False]
