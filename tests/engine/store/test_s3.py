"""Inputs and outputs on MinIO, on loopback, with dummy keys."""

import os
import shutil
import subprocess
import threading
import uuid
from contextlib import closing, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import xarray as xr
from commands import (
    ANY_PORT,
    LONG,
    QUBIT,
    assert_as_direct,
    command,
    free_port,
    start,
    status_of,
    sweep,
    wait_until,
    with_fault,
    write,
)
from matrices import normal

from gpuflow.engine.store import lease
from gpuflow.engine.store.location import Location

s3fs = pytest.importorskip("s3fs", reason="the s3 extra is missing")
MINIO = shutil.which("minio")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not MINIO, reason="minio is not installed")]
SECRET = "dummy-secret-for-tests"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    port = free_port()
    arguments = [MINIO, "server", "--address", f"127.0.0.1:{port}", tmp_path_factory.mktemp("s3")]
    own = {"ROOT_USER": "dummy", "ROOT_PASSWORD": SECRET, "UPDATE": "off", "BROWSER": "off"}
    environment = os.environ | {f"MINIO_{name}": x for name, x in own.items()}
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }

    def answers():
        with suppress(OSError), closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": environment}
    with subprocess.Popen(arguments, **quiet) as process, pytest.MonkeyPatch.context() as patch:
        try:
            for name, value in settings.items():
                patch.setenv(name, value)
            wait_until(answers)
            s3fs.S3FileSystem.clear_instance_cache()
            yield s3fs.S3FileSystem(use_listings_cache=False)
        finally:
            process.kill()


@pytest.fixture
def bucket(server):
    server.mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"


def test_from_s3_to_s3_on_a_cluster_and_resumed(server, bucket):
    a = normal((6, 4, 3))
    xr.Dataset({"a": (("run", "y", "x"), a)}).chunk(run=2).to_zarr(
        f"{bucket}/in.zarr", consolidated=False
    )
    output = f"{bucket}/deep/out.zarr"
    text = f"workflow: svd\ninput: {bucket}/in.zarr\noutput: {output}\nchunks: {{run: 2}}\n"
    with start("sweep", write(text), "--cluster=cpu", "--workers=1", *ANY_PORT) as process:
        said = process.stdout.read()
    assert process.returncode == 0, said
    server.pipe(f"{output}/singular_value/c/1/0", bytes(52))
    assert status_of(output)["missing"] == 2
    assert "4 points kept from before" in sweep(text).output
    np.testing.assert_allclose(xr.open_zarr(output).singular_value, np.linalg.svdvals(a))
    assert command("plot", output).exit_code == 0
    assert SECRET.encode() not in b"".join(server.cat(server.find(output)).values()) + said.encode()
    assert not server.find(f"{output}/.lease")
    server.pipe(f"{bucket}/in.zarr/a/c/0/0/0", server.cat(f"{bucket}/in.zarr/a/c/1/0/0"))
    assert "input differs" in sweep(text).output


def test_a_killed_sweep_resumes_to_the_same_result(server, bucket):
    url, environment = f"{bucket}/out.zarr", os.environ | with_fault("is slow until told")
    options = "-o", url, "--cluster=cpu", "--workers=1", *ANY_PORT
    with start("sweep", write(LONG), *options, env=environment) as process:
        wait_until(lambda: len(server.find(f"{url}/status/c")) > 3)
        process.kill()
    assert 0 < status_of(url)["missing"] < 600
    assert "kept from before" in sweep(LONG, "-o", url).output
    assert_as_direct(LONG, xr.open_zarr(url))


def test_overwrite_and_reuse(bucket):
    assert sweep(QUBIT + "save: modes", "-o", f"{bucket}/old.zarr").exit_code == 0
    assert sweep(QUBIT, "-o", f"{bucket}/old.zarr", "--overwrite").exit_code == 0
    assert "modes" not in xr.open_zarr(f"{bucket}/old.zarr")
    finer = sweep(QUBIT, "--set", "sweep.A.num=9", "--reuse", f"{bucket}/old.zarr")
    assert "35 points reused" in finer.output


def test_the_lock_holds(bucket):
    location = Location(f"{bucket}/out.zarr")
    with lease.hold(location.url, "first"):
        assert "another run is writing" in sweep(QUBIT, "-o", location.url).output
        with pytest.raises(FileExistsError):
            location.create(f"{lease.FOLDER}/1", b"{}")


def test_a_missing_bucket_is_not_created(server):
    result = sweep(QUBIT, "-o", "s3://no-such-bucket/out.zarr")
    assert ("bucket does not exist" in result.output, result.exit_code) == (True, 2)
    assert "no-such-bucket" not in server.ls("")


@pytest.mark.parametrize(
    "options", [["-o", "s3://bucket/out.zarr"], ["--set", "input=s3://bucket/in.zarr"]]
)
def test_missing_credentials_are_bad_input(server, options):
    environment = {k: x for k, x in os.environ.items() if "ACCESS_KEY" not in k} | {
        "HOME": os.getcwd()
    }
    write("workflow: svd\ninput: {random: [2, 2]}\n")
    with start("sweep", "case.yaml", "--cluster=direct", *options, env=environment) as process:
        said = process.stdout.read()
    assert ("credentials" in said, "Traceback" in said, process.returncode) == (True, False, 2), (
        said
    )


@pytest.mark.parametrize(
    "url", [f"s3://key:{SECRET}@bucket/x.zarr", f"s3://bucket/x.npy?token={SECRET}"]
)
@pytest.mark.parametrize("line", ["input: '{}'", "matrix: load('{}')", "matrix: sx\noutput: '{}'"])
def test_a_secret_in_a_url_is_refused_and_not_repeated(server, url, line):
    result = sweep(f"workflow: svd\n{line.format(url)}\n")
    assert ("cannot hold a password" in result.output, SECRET in result.output) == (True, False)


def test_overwrite_takes_a_name_literally(server, bucket):
    for name in ("r1", "r[1]", "r*"):
        assert sweep(QUBIT, "-o", f"{bucket}/{name}.zarr").exit_code == 0
    for name in ("r[1]", "r*"):
        assert "Done" in sweep(QUBIT, "-o", f"{bucket}/{name}.zarr", "--overwrite").output
        assert status_of(f"{bucket}/{name}.zarr")["missing"] == 0
    assert status_of(f"{bucket}/r1.zarr")["missing"] == 0


def test_a_run_that_was_taken_over_replaces_no_object(server, bucket, monkeypatch):
    url = f"{bucket}/out.zarr"
    with lease.hold(url, "stopped") as stopped:
        stopped.require_held()
        monkeypatch.setattr(lease, "_is_alive", lambda claim: False)
        assert sweep(QUBIT, "-o", url).exit_code == 0
        monkeypatch.setattr(stopped, "_require_held_lately", lambda: None)  # it has just checked
        with pytest.raises(lease.LeaseLostError):
            stopped.replace("quasienergy/c/0/0/0", b"stale")
    assert status_of(url)["missing"] == 0


@pytest.fixture
def faulty(server, monkeypatch):
    """A proxy of the server. `faulty.fault(method, path)` may answer "fail" or "lose the reply"."""
    upstream = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            fault = proxy.fault(self.command, self.path)
            status, headers, answer = 500, [("Content-Length", "0")], b""
            if fault != "fail":
                with closing(HTTPConnection(upstream)) as connection:
                    connection.request(self.command, self.path, body, dict(self.headers))
                    reply = connection.getresponse()
                    if fault is None:
                        status, headers, answer = reply.status, reply.getheaders(), reply.read()
            self.send_response_only(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(answer)

        protocol_version = "HTTP/1.1"
        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.fault = lambda method, path: None
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.server_port}")
        s3fs.S3FileSystem.clear_instance_cache()
        yield proxy
        proxy.shutdown()
    s3fs.S3FileSystem.clear_instance_cache()


def test_a_chunk_that_cannot_be_read_now_is_not_deleted(bucket, faulty, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    url, changes = f"{bucket}/out.zarr", []
    assert sweep(QUBIT, "-o", url).exit_code == 0

    def fault(method, path):
        if method in ("PUT", "DELETE") and "/c/" in path:
            changes.append(path)
        return "fail" if method in ("GET", "HEAD") and path.endswith("status/c/1/1") else None

    faulty.fault = fault
    assert (sweep(QUBIT, "-o", url).exit_code, changes) == (1, [])
    faulty.fault = lambda method, path: None
    assert "nothing left to compute" in sweep(QUBIT, "-o", url).output


@pytest.mark.parametrize("name", [".lease/1", "status/c/1/1"])
def test_a_lost_reply_does_not_stop_a_run(bucket, faulty, name):
    faults = ["lose the reply"]
    faulty.fault = lambda method, path: (
        faults.pop() if faults and method == "PUT" and path.endswith(name) else None
    )
    assert (sweep(QUBIT, "-o", f"{bucket}/out.zarr").exit_code, faults) == (0, [])
