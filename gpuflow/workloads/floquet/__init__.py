"""`workflow: floquet`"""

from gpuflow.workloads.floquet.settings import FloquetSettings as Settings
from gpuflow.workloads.floquet.workload import build

__all__ = ["Settings", "build"]
