"""What a fit stores at each point for its picture: the residual, and the two sides of it."""

from gpuflow.engine.workload import Workload
from gpuflow.expr.language.syntax import Syntax
from gpuflow.studies.readings import Reading

RESIDUAL, MODEL, DATA = "fit_residual", "fit_model", "fit_data"


def readings_of_a_fit(tree: Syntax, inner: Workload, varied: set[str]) -> dict[str, Reading]:
    assert inner.names is not None
    moving = {x for x in inner.names.definitions if inner.names.needed_for(x) & varied}
    sides = _sides(tree, moving | {x.name for x in inner.outputs})
    trees = {RESIDUAL: tree} | dict(zip((MODEL, DATA), sides, strict=False))
    found = {name: Reading.of(x, inner, as_entries=True) for name, x in trees.items()}
    is_alike = all(len(x.parts) in (1, len(found[RESIDUAL].parts)) for x in found.values())
    return found if is_alike else {RESIDUAL: found[RESIDUAL]}


def _sides(tree: Syntax, moving: set[str]) -> tuple[Syntax, ...]:
    """The model and the data of (model - data)/sigma. Nothing if it has no such form."""
    moves = [not x.free_names().isdisjoint(moving) for x in tree.children]
    if tree.kind == "list":
        pairs = [_sides(x, moving) for x in tree.children]
        return tuple(Syntax("list", None, x) for x in zip(*pairs, strict=False))
    if tree.kind == "product" and sum(moves) == 1 and tree.value[moves.index(True)] == "*":
        return _sides(tree.children[moves.index(True)], moving)
    if tree.kind != "sum" or all(moves) or not any(moves):
        return ()
    sign = tree.value[moves.index(True)]

    def side(is_model: bool) -> Syntax:
        terms = [k for k, x in enumerate(moves) if x == is_model]
        signs = tuple("+" if (tree.value[k] == sign) == is_model else "-" for k in terms)
        return Syntax("sum", signs, tuple(tree.children[k] for k in terms))

    return side(True), side(False)
