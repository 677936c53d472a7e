"""`workflow: masked_matmul`"""

from gpuflow.workloads.masked_matmul.settings import MaskedMatmulSettings as Settings
from gpuflow.workloads.masked_matmul.workload import build

__all__ = ["Settings", "build"]
