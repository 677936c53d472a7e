"""Launching the kernels in which a team of threads owns one matrix (`kernels/team.cuh`)."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gpuflow.backends.base import WARP, Launch, Launcher


class TeamKernel(NamedTuple):
    file: str  # its entry point has the same name
    macros: Mapping[str, int]
    lanes: int  # that it needs for one matrix
    shared_bytes: int  # for one matrix

    @property
    def team(self) -> int:
        if self.lanes <= WARP:
            return 1 << (self.lanes - 1).bit_length()
        return -(-self.lanes // WARP) * WARP

    @property
    def team_bytes(self) -> int:
        return -(-self.shared_bytes // 16) * 16

    @property
    def definitions(self) -> dict[str, str]:
        macros = {**self.macros, "TEAM": self.team, "TEAM_BYTES": self.team_bytes}
        return {name: str(int(value)) for name, value in macros.items()}

    def bound(self, launcher: Launcher) -> Launch:
        """Called with the number of teams, and then the kernel's other arguments."""
        team, block = self.team, max(self.team, WARP)
        launch = launcher.kernel(
            self.file,
            self.file.removesuffix(".cu"),
            self.definitions,
            block=block,
            shared_bytes=block // team * self.team_bytes,
        )
        return lambda count, *arguments: launch(count * team, np.int64(count), *arguments)

    def run(self, launcher: Launcher, count: int, *arguments: Any) -> None:
        self.bound(launcher)(count, *arguments)
