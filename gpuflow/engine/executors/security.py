"""TLS for the clusters that gpuflow starts. Settings are the keywords of Dask's `Security`."""

from typing import Any

Tls = dict[str, Any]
_ROLES = ("client", "scheduler", "worker")


def settings_of(security: Any) -> Tls:
    files = [f"tls_{role}_{part}" for role in _ROLES for part in ("cert", "key")]
    return {key: getattr(security, key) for key in ("require_encryption", "tls_ca_file", *files)}


def own_cluster_tls(leaves_loopback: bool) -> Tls | None:
    """Dask's own if the user has configured it, else a new certificate where one is needed.

    That one is held as text, so its key is never in a folder that others may read.
    """
    from distributed import Security

    security = Security()
    if security.require_encryption or security.get_tls_config_for_role("scheduler")["cert"]:
        return settings_of(security)
    return settings_of(Security.temporary()) if leaves_loopback else None


def cluster_options(tls: Tls | None) -> dict[str, Any]:
    from distributed import Security

    return {} if tls is None else {"protocol": "tls://", "security": Security(**tls)}


def worker_environment(tls: Tls | None) -> dict[str, str]:
    """A command line would show a key to every user of the machine."""
    names = {"CA_FILE": "ca_file", "WORKER__CERT": "worker_cert", "WORKER__KEY": "worker_key"}
    found = {name: (tls or {}).get(f"tls_{key}") for name, key in names.items()}
    return {f"DASK_DISTRIBUTED__COMM__TLS__{name}": x for name, x in found.items() if x}
