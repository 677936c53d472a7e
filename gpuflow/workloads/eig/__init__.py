"""`workflow: eig`"""

from gpuflow.workloads.eig.workload import EigSettings as Settings
from gpuflow.workloads.eig.workload import build

__all__ = ["Settings", "build"]
