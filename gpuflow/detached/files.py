"""The files beside a detached run's store: its log, and what a driver in Slurm's queue needs."""

import hashlib
import os
import pickle
import re
import shutil
from pathlib import Path

import cloudpickle

from gpuflow.engine.code import CODE
from gpuflow.engine.request import Detached, Request
from gpuflow.errors import RunError, WorkflowError
from gpuflow.inputs.paths import is_local

_REQUEST = "request.pickle"


def log_path(url: str) -> Path:
    """That of a store at a URL is in the current folder."""
    return Path(f"{url if is_local(url) else url.rstrip('/').rpartition('/')[2]}.log").absolute()


def add_to_log(log: Path, descriptor: int) -> None:
    """All that has been written to an open file."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as file:
        file.write(os.pread(descriptor, os.fstat(descriptor).st_size, 0))


def job_folder(detached: Detached) -> Path:
    return Path(detached.log).with_name(f".{detached.name}")


def remove_job_folder(detached: Detached) -> None:
    if re.fullmatch(r"gpuflow-[0-9a-f]+", detached.name):  # it may come from a store's note
        shutil.rmtree(job_folder(detached), ignore_errors=True)


def packed(request: Request) -> bytes:
    """The run as it was checked, so that later edits to its file or plug-in do not change it."""
    try:
        return f"{CODE}\n".encode() + bytes(cloudpickle.dumps(request))
    except (pickle.PicklingError, TypeError) as error:
        raise WorkflowError(f"the workflow cannot be sent to another process: {error}") from None


def unpacked(contents: bytes) -> Request:
    code, _, pickled = contents.partition(b"\n")
    if code.decode() != CODE:
        raise RunError(
            f"it was submitted with {code.decode()}, but here is {CODE}; submit it again"
        )
    request: Request = pickle.loads(pickled)
    return request


def save(request: Request, detached: Detached) -> str:
    """Returns a digest for the job's script. Only the user can read it: it holds a TLS key."""
    contents = packed(request)
    job_folder(detached).mkdir(mode=0o700, parents=True)
    (job_folder(detached) / _REQUEST).write_bytes(contents)
    return hashlib.sha256(contents).hexdigest()


def load(detached: Detached, digest: str) -> Request:
    """Others may be able to replace the folder, and loading a pickle can run any code."""
    path = job_folder(detached) / _REQUEST
    try:
        contents = path.read_bytes()
    except OSError as error:
        raise RunError(f"{path} cannot be read on this node: {error.strerror}") from None
    if hashlib.sha256(contents).hexdigest() != digest:
        raise RunError(f"{path} is not the file that was submitted")
    return unpacked(contents)
