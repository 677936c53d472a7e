"""The `gpuflow` command."""

import json
import sys

import click

from gpuflow._version import __version__
from gpuflow.cli.bench import bench
from gpuflow.cli.doctor import doctor
from gpuflow.cli.new import new
from gpuflow.cli.plot import plot
from gpuflow.cli.status import cancel, status
from gpuflow.cli.sweep import sweep


@click.group(
    commands=[sweep, status, cancel, plot, bench, new, doctor],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__)
def main() -> None:
    """Floquet sweeps and other batched matrix jobs on Dask GPU clusters.

    Start with: gpuflow new floquet && gpuflow sweep floquet.yaml
    """
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name such as Δ in an ASCII log


@main.command()
def schema() -> None:
    """Print the JSON Schema of workflow files, for editors."""
    from gpuflow.workloads.registry import json_schema

    print(json.dumps(json_schema(), indent=2))
