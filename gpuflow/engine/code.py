"""Which gpuflow this process runs. Checkouts of one version may differ, so the sources count."""

import hashlib
from pathlib import Path

from gpuflow._version import __version__


def _digest() -> str:
    package, hasher = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(x for pattern in ("*.py", "*.cu", "*.cuh") for x in package.rglob(pattern)):
        hasher.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return hasher.hexdigest()[:8]


# Taken at import, so a worker that outlives an upgrade still says what it has loaded.
CODE = f"gpuflow {__version__} ({_digest()})"
