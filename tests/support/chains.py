"""Random chains of sites as workflows, with their matrices built without gpuflow."""

from functools import reduce
from typing import NamedTuple

import numpy as np
from reference import random_hermitian
from scipy.linalg import expm

from gpuflow.engine.workload import Batch
from gpuflow.inputs.document import Document
from gpuflow.workloads import registry


class Chain(NamedTuple):
    keys: dict
    steps: list  # each one's matrix and duration, which is None for a kick

    def until(self, time):
        """U from 0 to just before any kick at this time; with None, over the whole period."""
        u, now = np.eye(len(self.steps[0][0])), 0
        for h, duration in self.steps:
            if time is not None and now >= time - 1e-12:
                break
            length = (
                1 if duration is None else duration if time is None else min(duration, time - now)
            )
            u, now = expm(-1j * length * h) @ u, now + (duration or 0)
        return u

    @property
    def period(self):
        return sum(duration or 0 for _, duration in self.steps)


def random_chain(seed, sites, kinds, levels=2, real=False, matrices=True):
    """Of the kinds of step, only "bonds" has terms that do not commute. "sites" is a kick."""
    random, operators, written, steps = np.random.default_rng(seed), {}, [], []

    def product(*places, diagonal=False):
        factors, names = [np.eye(levels)] * sites, []
        for place in places:
            matrix = random_hermitian(random, levels, real)
            factors[place] = np.diag(np.diag(matrix)) if diagonal else matrix
            operators[name := f"m{len(operators)}"] = factors[place]
            names.append(f"site({name}, {place}, {sites})")
        return "*".join(names), reduce(np.kron, factors) if matrices else 0

    for kind in kinds:
        order = random.permutation(sites).tolist()
        places = {
            "diagonal": [(i, i + 1) for i in range(sites - 1)] + [(i,) for i in range(sites)],
            "sites": [(i,) for i in range(sites)],
            "pairs": [(i, i + 1) for i in range(0, sites - 1, 2)] * 2 + [(0,), (sites - 1,)],
            "far": list(zip(order[::2], order[1::2], strict=False)) * 2,
            "bonds": [(i, i + 1) for i in range(sites - 1)] + [(0, 2, 3)],
        }[kind]
        texts, terms = zip(*(product(*x, diagonal=kind == "diagonal") for x in places), strict=True)
        text, duration = " + ".join(texts), None if kind == "sites" else random.uniform(0.5, 1)
        written.append(
            {"kick": text} if duration is None else {"hamiltonian": text, "duration": duration}
        )
        steps.append((sum(terms), duration))
    return Chain({"operators": operators, "steps": written}, steps)


def computed(workflow, backend):
    """The arrays at all the points, from the workload's solver on an opened back end."""
    document = Document.read(workflow)
    workload = registry.build(registry.settings_of(document), document)
    solver = workload.solver(backend)
    with np.errstate(all="ignore"):
        return solver.compute(Batch(np.arange(workload.points), {})).arrays, solver.methods
