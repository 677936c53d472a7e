"""What the launchers for a real GPU share, whichever compiler they use."""

import cupy
import numpy as np

from gpuflow.backends.kernels import Launcher


class GpuLauncher(Launcher):
    def host_flags(self, count: int) -> np.ndarray:
        # With unified addressing, the GPU reaches pinned memory at the host's address.
        flags = np.frombuffer(cupy.cuda.alloc_pinned_memory(count), bool, count)
        flags.fill(False)
        return flags

    def wait(self) -> None:
        cupy.cuda.get_current_stream().synchronize()
