"""Names whose values a study sets point by point, in place of those that the workflow gives."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpuflow.expr import real
from gpuflow.expr.grid import FREE
from gpuflow.expr.matrices import Varying
from gpuflow.expr.real import Node, Real, lineage


@dataclass(frozen=True, eq=False, repr=False)
class Free(Node):
    """Numbers (entries,) at each point: those that its batch gives, or else the defaults."""

    name: str
    defaults: tuple[Real, ...]
    size: int

    @classmethod
    def of(cls, name: str, defaults: Sequence[Real] = (), size: int = 0) -> "Free":
        size = size or len(defaults)
        fields = lineage(f"free {name}".encode(), defaults, size)
        fields["axes"] |= {FREE}
        return cls(name=name, defaults=tuple(defaults), size=size, **fields)

    def entries(self, part: str = "real") -> list[Real]:
        return [real.entry(self, (k,), part) for k in range(self.size)]


def free_nodes(roots: Iterable[object]) -> set[Node]:
    """All the nodes under these that depend on a free name. Other objects are passed over."""
    found: set[Node] = set()
    pending = list(roots)
    while pending:
        if isinstance(node := pending.pop(), Node) and FREE in node.axes and node not in found:
            found.add(node)
            if isinstance(node, Real):
                pending += node.args or (node.data[:1] if node.op in ("entry", "column") else ())
            elif isinstance(node, Varying | Free):
                pending += node.defaults if isinstance(node, Free) else node.args
    return found


def free_names(roots: Iterable[object]) -> set[str]:
    return {x.name for x in free_nodes(roots) if isinstance(x, Free)}
