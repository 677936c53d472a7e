import campaign
import dask.array
import emulated_cuda
import pytest

from gpuflow.backends.choice import NAMES, missing_for, open_backend

pytest.register_assert_rewrite("commands", "matrices")


def pytest_runtest_setup(item):
    marker = item.get_closest_marker("gpu")
    if marker and (reason := missing_for(marker.kwargs.get("backend", "cupy"))):
        pytest.skip(reason)


ON_A_GPU = [pytest.param(name, marks=pytest.mark.gpu(backend=name)) for name in NAMES[1:]]


@pytest.fixture(params=["numpy", *ON_A_GPU])
def any_backend(request):
    return request.param


@pytest.fixture(params=["numpy", "emulated", ON_A_GPU[0]])
def opened(request, monkeypatch):
    """A back end itself. The emulated one runs the CUDA kernels on the CPU."""
    if request.param != "emulated":
        return open_backend(request.param)
    if emulated_cuda.COMPILER is None:
        pytest.skip("emulating CUDA needs g++")
    # No library may take over from a kernel, whether for speed or because that failed.
    monkeypatch.setattr("gpuflow.linalg.dense.svd.svd_kernel.is_fastest", lambda *_: True)
    monkeypatch.setattr("gpuflow.linalg.dense.svd.singular.lapack_svd", None)
    return emulated_cuda.EmulatedBackend()


@pytest.fixture(params=["numpy", "dask", ON_A_GPU[0]])
def kind(request):
    """Makes each kind of array that `gpuflow.linalg` takes."""
    if request.param == "dask":
        return lambda a: dask.array.from_array(a, chunks=2)
    return open_backend(request.param).xp.asarray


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


@pytest.fixture
def eager_interpolation():
    with campaign.eager_interpolation():
        yield


@pytest.fixture(
    params=[
        "emulated",
        *(pytest.param(x, marks=pytest.mark.gpu(backend=x)) for x in ("cupy", "pycuda")),
    ]
)
def with_kernels(request):
    if request.param != "emulated":
        return open_backend(request.param)
    if emulated_cuda.COMPILER is None:
        pytest.skip("emulating CUDA needs g++")
    return emulated_cuda.EmulatedBackend()
