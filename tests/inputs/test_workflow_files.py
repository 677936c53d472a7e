"""Reading workflow files, and refusing bad ones."""

import json
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from commands import QUBIT, command, sweep, write

HEAD = "workflow: floquet\nparameters: {omega: 1}\n"
GOOD = HEAD + "hamiltonian: sz\n"
STEPS = "workflow: floquet\nsteps:\n"
ALIASES = "".join(f"  l{i + 1}: &l{i + 1} [{f'*l{i}, ' * 10}]\n" for i in range(9))
NAME_CHAIN = "".join(f"  x{i + 1}: cos(x{i})\n" for i in range(400))

# The file, the line that the message must name, and words that it must hold.
REFUSED = {
    "empty": ("", None, "mapping"),
    "a list": ("- 1\n", None, "mapping"),
    "two documents": (GOOD + "---\n" + GOOD, 4, "more than one"),
    "not text": (GOOD.encode() + b"# \xff\n", 4, "UTF-8"),
    "tab": ("workflow: floquet\nparameters:\n\tomega: 1\n", 3, "tabs"),
    "no-break space": ("workflow:\u00a0floquet\nhamiltonian: sz\n", 2, "plain space"),
    "tag": (HEAD + "hamiltonian: !!python/object/apply:os.getcwd []\n", 3, "tags"),
    "alias bomb": (GOOD + "operators:\n  l0: &l0 [1]\n" + ALIASES, 11, "limit"),
    "deep YAML": (HEAD + "hamiltonian: " + "[" * 300 + "]" * 300, 3, "nested"),
    "repeated key": (GOOD + "sweep:\n  amp: [1]\n  amp: [2]\n", 6, "sweep.amp", "line 5"),
    "split at a comma": (STEPS + "  - {hamiltonian: chain(2, sz), duration: 1}\n", 3, "quote"),
    "split at a bracket": (GOOD + "operators: {h: [1], g: h[0]}\n", 4, "quote"),
    "no workflow": ("hamiltonian: sz\n", 1, "workflow", "floquet"),
    "misspelt workflow": ("workflow: flocket\n", 1, "did you mean 'floquet'"),
    "version": (GOOD + "version: 2\n", 4, "version", "must be 1"),
    "unknown key": (GOOD + "tolerence: 1e-6\n", 4, "tolerence", "'tolerance'"),
    "unknown inner key": (GOOD + "sweep:\n  A:\n    start: 0\n    stpo: 1\n", 7, "'stop'"),
    "unknown output": (GOOD + "save: [modes, mode]\n", 4, "'modes', 'propagator'"),
    "tolerance": (GOOD + "tolerance: 0\n", 4, "between 0 and 1"),
    "unknown name": (HEAD + "hamiltonian: cos(omgea*t)*sx\n", 3, "omgea", "'omega'"),
    "python": (HEAD + "hamiltonian: sz*__import__('math').e\n", 3, "hamiltonian"),
    "true": (HEAD + "hamiltonian: true\n", 3, "true"),
    "nan": (HEAD + "hamiltonian: .nan\n", 3, "finite"),
    "cycle": (GOOD + "operators:\n  a: b\n  b: 2*a\n", 5, "a -> b -> a"),
    "twice": (GOOD + "sweep:\n  omega: [1]\n", 5, "twice"),
    "time": (GOOD + "operators:\n  t: 1\n", 5, "time"),
    "bad name": (GOOD + "operators:\n  my-op: sx\n", 5, "letters"),
    "axis named as a result": (GOOD + "sweep:\n  error: [1]\n", 5, "result"),
    "axis named as a dimension": (GOOD + "sweep:\n  level: [1]\n", 5, "dimension"),
    "coordinate named as a result": (GOOD + "sweep: {A: [1]}\noperators: {status: 2*A}\n", 5, "result"),
    "deep names": (GOOD + "sweep: {x0: [1, 2]}\noperators:\n" + NAME_CHAIN, 205, "nested"),
    "empty axis": (GOOD + "sweep: {A: []}\n", 4, "at least one"),
    "number as an axis": (GOOD + "sweep: {A: 3}\n", 4, "must be a list"),
    "complex axis": (GOOD + "sweep: {A: [1j]}\n", 4, "real"),
    "axis of an axis": (GOOD + "sweep: {A: [1, 2], B: [A]}\n", 4, "depends on A"),
    "num and step": (GOOD + "sweep: {A: {start: 0, stop: 1, num: 2, step: 1}}\n", 4, "either"),
    "step away": (GOOD + "sweep: {A: {start: 0, stop: 1, step: -1}}\n", 4, "does not lead"),
    "tiny step": (GOOD + "sweep: {A: {start: 0, stop: 1, step: 1e-320}}\n", 4, "limit"),
    "log through zero": (GOOD + "sweep: {A: {start: 0, stop: 1, num: 3, scale: log}}\n", 4, "sign"),
    "long axis": (GOOD + "sweep: {A: {start: 0, stop: 1, num: 1e14}}\n", 4, "100,000,000"),
    "huge grid": (GOOD + "sweep: {A: &a {start: 0, stop: 1, num: 1e6}, B: *a}\n", 4, "limit"),
    "huge operator": (HEAD + "hamiltonian: chain(40, sz)\n", 3, "2^40", "16,384"),
    "chunks": (GOOD + "sweep: {amp: [1]}\nchunks: {anp: 1}\n", 5, "'amp'"),
    "empty chunks": (GOOD + "sweep: {amp: [1]}\nchunks: {amp: 0}\n", 5, "greater than 0"),
    "missing file": (HEAD + "hamiltonian: load('nowhere.npy')\n", 3, "nowhere.npy"),
    "track no axis": (GOOD + "sweep: {amp: [1]}\ntrack: anp\n", 5, "did you mean 'amp'"),
    "observable's size": (GOOD + "expect:\n  n: number(3)\n", 5, "expect.n", "3 x 3", "2 x 2"),
    "observable named as an axis": (GOOD + "sweep: {z: [1]}\naverage: {z: sz}\n", 5, "an axis"),
    "observable named twice": (GOOD + "expect: {z: sz}\naverage: {z: sz}\n", 5, "another result"),
    "observable named as a result": (GOOD + "expect: {error: sz}\n", 4, "another result"),
    "observable named as a dimension": (GOOD + "expect: {time: sz}\nsave: micromotion\n", 4, "dimension"),
    "observable named as a path": (GOOD + "expect: {../z: sz}\n", 4, "letters"),
    "no symmetry": (GOOD + "sector: [{operator: sx, value: 1}]\n", 4, "commute with hamiltonian"),
    "empty sector": (GOOD + "sector: [{operator: sz, value: 0.5}]\n", 4, "no state"),
    "moving sector": (GOOD + "sweep: {s: [.5, -.5]}\nsector: [{operator: sz/2, value: s}]\n", 5, "axis"),
    "sambe with steps": (STEPS + "  - kick: sx\nmethod: sambe\n", 4, "harmonics"),
    "no system": (HEAD, 1, "one of hamiltonian, steps and generator"),
    "two systems": (GOOD + "steps: [{kick: sx}]\n", 4, "one of hamiltonian, steps and generator"),
    "no period": ("workflow: floquet\nhamiltonian: cos(t)*sx\n", 2, "omega or T"),
    "zero frequency": ("workflow: floquet\nsweep: {omega: [1, 0]}\nhamiltonian: sz\n", 2, "positive", "omega = 0"),
    "two periods": (GOOD + "operators: {T: 6}\n", 4, "agree"),
    "wrong period": (HEAD + "hamiltonian: cos(1.5*t)*sx\n", 3, "period"),
    "slightly wrong period": (HEAD + "hamiltonian: 1e6 + cos(1.001*t)*sx\n", 3, "period"),
    "slope jumps": (HEAD + "hamiltonian: sin(t/2)*sx\n", 3, "repeat: true"),
    "pulse cut by the end": (HEAD + "hamiltonian: 1e4*exp(-(1e4*t)^2)*sx\n", 3, "period"),
    "jump": (HEAD + "hamiltonian: sign(cos(t))*sx\n", 3, "steps"),
    "not Hermitian": (HEAD + "hamiltonian: sz + cos(t)*sp\n", 3, "Hermitian"),
    "slightly not Hermitian": (HEAD + "hamiltonian: 1e5*sz + 1e-6j*sx\n", 3, "Hermitian"),
    "briefly not Hermitian": (HEAD + "hamiltonian: exp(-((t - 1)*1e4)^2)*sp\n", 3, "Hermitian"),
    "not Hermitian in a smooth pulse": (HEAD + "hamiltonian: sz + cos(t/2)^400*sp\n", 3, "Hermitian"),
    "not Hermitian at a corner": (HEAD + "sweep: {A: {start: 1, stop: -1e-7, num: 1e6}}\nhamiltonian: sqrt(A)*sx\n", 4, "A = -1e-07"),
    "kick not Hermitian": (STEPS + "  - kick: sx\n  - kick: sp\n", 4, "steps.1.kick", "Hermitian"),
    "step sizes": (STEPS + "  - kick: sx\n  - kick: eye(3)\n", 4, "3 x 3", "2 x 2"),
    "no duration": (STEPS + "  - hamiltonian: sx\n", 3, "duration"),
    "duration with t": (STEPS + "  - kick: sx\n  - {hamiltonian: sx, duration: t}\n", 4, "time"),
    "negative duration": (STEPS + "  - {hamiltonian: sx, duration: 3}\n  - {hamiltonian: sx, duration: -1}\n", 4, "negative"),
    "durations against T": (HEAD + "steps: [{hamiltonian: sx, duration: 3}]\n", 2, "agree"),
}  # fmt: skip


@pytest.mark.parametrize("name", REFUSED)
def test_refusal(name):
    text, line, *words = REFUSED[name]
    result = sweep(text)
    assert result.exit_code == 2
    assert result.output.count("\n") == 1
    assert result.output.startswith(f"error: case.yaml:{line}: " if line else "error: case.yaml")
    for word in words:
        assert word in result.output
    assert [path.name for path in Path().iterdir()] == ["case.yaml"]


def test_a_file_cannot_drive_the_terminal():
    result = sweep(GOOD + '"\\e]0;title\\a[red]": 1\n')
    assert "\\x1b]0;title\\x07[red]" in result.output


def test_a_missing_file():
    result = command("sweep", "nowhere.yaml")
    assert (result.exit_code, result.output.count("nowhere.yaml")) == (2, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_as_editors_save_it(encoding):
    text = (
        "workflow: floquet\r\nparameters: {lambda: 1e-1, Δ: .5, omega: '2', no: 010, null: 0x2}\r\n"
        "operators:\r\nsweep: {on: [0, 1]}\r\nhamiltonian: (Δ^2 + on*lambda*no/null)*sz\r\n"
    )
    assert sweep(text.encode(encoding)).exit_code == 0
    np.testing.assert_allclose(xr.open_zarr("case.zarr").quasienergy[:, 1], [0.25, 0.75])


def test_json_is_yaml():
    workflow = {"workflow": "floquet", "parameters": {"T": 1}, "hamiltonian": [[1e-3, 0], [0, 1]]}
    assert sweep(json.dumps(workflow, indent="\t")).exit_code == 0
    np.testing.assert_allclose(xr.open_zarr("case.zarr").quasienergy, [1e-3, 1])


@pytest.mark.parametrize(
    ("axis", "values"),
    [
        ("[0, 0.5, pi/2]", [0, 0.5, np.pi / 2]),
        ("{start: 1, stop: -omega, num: 4}", np.linspace(1, -1, 4)),
        ("{start: 2, stop: 5, num: 1}", [2]),
        ("{start: 1e-3, stop: 10, num: 5, scale: log}", np.geomspace(1e-3, 10, 5)),
        ("{start: -1, stop: -100, num: 3, scale: log}", [-1, -10, -100]),
        ("{start: 0, stop: 0.3, step: 0.1}", [0, 0.1, 0.2, 0.3]),
        ("{start: 0, stop: 1, step: 0.4}", [0, 0.4, 0.8]),
        ("{start: 2, stop: 0, step: -1}", [2, 1, 0]),
        ("{start: 1e9, stop: 1000000000.3, step: 0.1}", 1e9 + np.arange(4) / 10),
        ("2*range(3)", [0, 2, 4]),
    ],
)
def test_axis(axis, values):
    assert sweep(GOOD + f"sweep:\n  A: {axis}\n").exit_code == 0
    np.testing.assert_allclose(xr.open_zarr("case.zarr").A, values, rtol=1e-15)


def test_paths_in_a_file_are_relative_to_it():
    path = write(HEAD + "hamiltonian: load('h.npy')\noutput: out/result.zarr\n", "project/w.yaml")
    np.save("project/h.npy", np.diag([0.1, 0.2]))
    assert command("sweep", path, "--cluster", "direct").exit_code == 0
    np.testing.assert_allclose(xr.open_zarr("project/out/result.zarr").quasienergy, [0.1, 0.2])
    assert command("sweep", path, "--cluster", "direct", "-o", "here.zarr").exit_code == 0
    assert Path("here.zarr").is_dir()


def test_set_changes_one_value():
    text = GOOD + "sweep: {A: &a {start: 0, stop: 1, num: 2}, B: *a, C: [1, 2]}\n"
    assignments = ["sweep.A.num=3", "sweep.C.1=pi", "save=[modes]", "hamiltonian=chain(2, sz)"]
    assert sweep(text, *(f"--set={a}" for a in assignments)).exit_code == 0
    result = xr.open_zarr("case.zarr")
    assert result.modes.shape == (3, 2, 2, 4, 4)
    assert result.C[1] == np.pi


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--set=sweep.A.num=-1", "with --set sweep.A.num: sweep.A.num"),
        ("--set=parameters.gpa=1", "did you mean 'gap'"),
        ("--set=hamiltonian.x=1", "no such place"),
        ("--set=sweep", "KEY=VALUE"),
        ("--set=save=[modes", "not closed"),
        ("--backend=cuda", "'numpy'"),
        ("--backend=magma", "not available"),
        ("--cluster=gpu", "address or file, but is 'gpu'; did you mean 'cuda'"),
        ("--workers=0", "greater than 0"),
        ("--output=", "empty"),
    ],
)
def test_bad_option(option, words, monkeypatch):
    monkeypatch.setenv("GPUFLOW_MAGMA", "absent")
    result = sweep(QUBIT, option)
    assert result.exit_code == 2
    assert words in result.output
