"""The keys under `cluster`."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field, WithJsonSchema

from gpuflow.keys import Model, Positive


def _like(pattern: str, example: str) -> Any:
    """These go into a job script, so they hold nothing that a shell or sbatch would interpret."""

    def checked(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"must be like {example}")
        return text

    return AfterValidator(checked), WithJsonSchema({"type": "string", "pattern": f"^{pattern}$"})


Word = Annotated[str, *_like(r"\w[\w.,@+-]*", "gpu-long: letters, digits and _ . , @ + -")]
Features = Annotated[str, *_like(r"\w[\w.,&|*-]*", "a100|h100")]
Walltime = Annotated[str, *_like(r"(\d+-)?\d+(:\d+){0,2}", '"02:00:00" or "1-12"')]
Memory = Annotated[str, *_like(r"[1-9]\d{0,8}(\.\d+)? ?[MGT]i?B?", "32GB")]


class Cluster(Model):
    kind: str = "auto"
    """auto, cuda, cpu, direct, slurm, allocation, or a scheduler's address or file."""
    workers: Positive | None = None
    """Default: one for each GPU, or for each CPU core; one Slurm job."""
    dashboard: str | None = None
    """HOST:PORT of the Dask dashboard. Default: 127.0.0.1:8787, or a free port."""
    devices: list[Annotated[int, Field(ge=0)]] | None = None
    """For cuda: which of the visible GPUs, counted from 0. Default: all."""
    queue: Word | None = None
    """Slurm's partition."""
    driver_queue: Word | None = None
    """The partition of a detached run's driver, which needs no GPU. Default: the same."""
    account: Word | None = None
    qos: Word | None = None
    reservation: Word | None = None
    constraint: Features | None = None
    gpus: Positive | None = None
    """The GPUs of each job, with a worker on each. Default: 1."""
    gpu_type: Word | None = None
    """As in --gres=gpu:TYPE:1."""
    walltime: Walltime | None = None
    """The time limit of each job; one that ends is replaced. Default: 30 minutes."""
    memory: Memory | None = None
    """The memory of each job. G means GiB, as for sbatch. Default: 16GiB."""
    cores: Positive | None = None
    """The CPU cores of each job. Default: 4 for each GPU."""
    interface: Word | None = None
    """The network on which jobs reach the scheduler, such as ib0."""

    def slurm(self) -> dict[str, Any]:
        """The keys that only Slurm takes."""
        general = {"kind", "workers", "dashboard", "devices"}
        return self.model_dump(exclude=general, exclude_none=True)
