"""Reaching a scheduler."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from distributed import Client, Security, rpc

from gpuflow.engine.executors.security import Tls
from gpuflow.errors import WorkflowError

_CONNECT_SECONDS = 10


async def _greet(address: str, security: Security) -> None:
    async with (
        asyncio.timeout(_CONNECT_SECONDS),
        rpc(address, connection_args=security.get_connection_args("client")) as scheduler,
    ):
        await scheduler.identity()


def connect(address: str, tls: Tls | None = None) -> Client:
    try:
        security = Security(**tls or {})
        # A client waits for ever on a port that is open but silent. The thread is for callers whose
        # own event loop is running, as in a notebook.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, _greet(address, security)).result()
        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False, security=security)
    except (OSError, ValueError, TypeError, RuntimeError, MemoryError) as error:
        reason = str(error) or "timed out"
        raise WorkflowError(
            f"no Dask scheduler answers at {address} ({reason}); start one with: dask scheduler; "
            "a tls:// address needs Dask's TLS settings",
            ("cluster",),
        ) from None
