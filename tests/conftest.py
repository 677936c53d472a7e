import pytest

from gpuflow.backends.choice import missing_for


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := missing_for("cupy")):
        pytest.skip(reason)


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


@pytest.fixture
def solve(backend):
    """Runs the keys of a Floquet workflow in this process, on each back end."""
    import gpuflow

    def run(**keys):
        workflow = {"workflow": "floquet", **keys}
        return gpuflow.sweep(workflow, backend=backend, cluster="direct", quiet=True)

    return run


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
