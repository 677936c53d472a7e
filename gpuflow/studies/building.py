"""From a workflow's settings to its workload, inside the studies that its keys ask for."""

from dataclasses import replace
from functools import partial
from typing import Any

from gpuflow.engine.workload import Identity, Provenance, Workload
from gpuflow.errors import WorkflowError
from gpuflow.inputs.document import Document
from gpuflow.inputs.identity import GRID_KEYS
from gpuflow.inputs.settings import Convergence, Settings, SweepSettings
from gpuflow.plugin import UserFunction
from gpuflow.studies.inner import Build
from gpuflow.studies.sizes import over_sizes
from gpuflow.workloads import registry


def build(
    settings: Settings, document: Document, definition: UserFunction | None = None
) -> Workload:
    """Each size is converged on its own, and each search takes its derivatives as it goes."""
    chain: Build = partial(registry.build, document=document, definition=definition)
    if not isinstance(settings, SweepSettings):
        return registry.build(settings, document, definition)
    if settings.find or settings.derivatives:
        chain = partial(_varying, build=chain)
    if isinstance(wanted := getattr(settings, "converge", None), Convergence):
        from gpuflow.studies.convergence import converged

        chain = partial(converged, wanted, chain)
    return over_sizes(settings, chain)


def _varying(settings: SweepSettings, build: Build) -> Workload:
    from gpuflow.studies.derivatives import differentiated
    from gpuflow.studies.precise import precise
    from gpuflow.studies.search.workload import searching

    searched = settings.variation.free.union(settings.find.vary if settings.find else ())
    free = searched.union(x.by for x in settings.derivatives.values())
    inner = precise(settings.varied(free=free), build)
    if inner.names is None:
        key = "find" if settings.find else "derivatives"
        raise WorkflowError("it goes with matrix, not with input", (key,))
    if (trial := inner.trial) is not None:

        def conclude(measured: Any) -> Workload:
            return _varying(settings, lambda x: _concluded(build(x), measured))

        return replace(inner, trial=trial._replace(conclude=conclude))
    # A derivative leaves its name where it was, so what follows from that is still a coordinate.
    plain = inner if free == searched else build(settings.varied(free=searched))
    pairs = zip(inner.outputs, plain.outputs, strict=True)
    inner = replace(
        inner,
        outputs=tuple(x._replace(details=y.details) for x, y in pairs),
        coordinates=plain.coordinates,
        provenance=_provenance(settings, plain.provenance),
    )
    return searching(settings, *differentiated(settings, inner))


def _concluded(workload: Workload, measured: Any) -> Workload:
    assert workload.trial is not None
    return workload.trial.conclude(measured)


def _provenance(settings: SweepSettings, plain: Provenance) -> Provenance:
    """The studies' expressions are in the identity already, and their other keys are added."""
    own = {
        f"derivatives.{k}": f"of order {x.order} by {x.by}" for k, x in settings.derivatives.items()
    }
    decisive, explanatory = plain.identity
    if search := settings.find:
        own |= {"find.within": f"{search.within:.14g}", "find.over": ", ".join(sorted(search.over))}
        # All the values of these axes enter each search, so no other run's points can be reused.
        for key, x in decisive.items():
            is_shared = key.startswith(GRID_KEYS[0]) and key.split(".")[1] in search.over
            if is_shared or (search.over and key in plain.input_keys):
                own[f"what find is over, {key},"] = x
    return replace(plain, identity=Identity({**decisive, **own}, explanatory))
