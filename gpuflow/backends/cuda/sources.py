"""The package's CUDA sources, as self-contained text for any compiler."""

import re
from collections.abc import Mapping
from pathlib import Path

KERNELS = {path.name: path for path in Path(__file__).parents[2].rglob("*.cu*")}


def cuda_source(file: str, definitions: Mapping[str, str]) -> str:
    """Headers are pasted in, because compilers' caches do not notice a change in one."""
    macros = "".join(f"#define {name} {value}\n" for name, value in definitions.items())
    return macros + re.sub(
        r'^#include "(.+)"$',
        lambda match: KERNELS[match[1]].read_text(encoding="utf-8"),
        KERNELS[file].read_text(encoding="utf-8"),
        flags=re.MULTILINE,
    )
