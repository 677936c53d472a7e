"""Dask's TLS settings, for the clusters that gpuflow starts."""

from typing import Any


def tls_options() -> dict[str, Any]:
    """A cluster's keywords. It uses TLS if Dask's configuration requires it or has certificates."""
    from distributed import Security

    security = Security()
    if security.require_encryption or security.get_tls_config_for_role("scheduler")["cert"]:
        return {"protocol": "tls://", "security": security}
    return {}
