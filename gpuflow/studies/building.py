"""From a workflow's settings to its workload, inside the studies that its keys ask for."""

from functools import partial

from gpuflow.engine.workload import Workload
from gpuflow.inputs.document import Document
from gpuflow.inputs.settings import Settings, SweepSettings
from gpuflow.plugin import UserFunction
from gpuflow.studies.convergence import converged
from gpuflow.studies.sizes import over_sizes
from gpuflow.workloads import registry


def build(
    settings: Settings, document: Document, definition: UserFunction | None = None
) -> Workload:
    plain = partial(registry.build, document=document, definition=definition)
    if not isinstance(settings, SweepSettings):
        return plain(settings)
    return over_sizes(settings, partial(converged, build=plain))
