"""A workflow's masks: their keys, reading their arrays, and their part in a run's identity."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Discriminator, Field, Tag, WithJsonSchema

from gpuflow import limits
from gpuflow.errors import WorkflowError, blame
from gpuflow.inputs.arrays.formats import entries_of, open_array, reading
from gpuflow.inputs.files import fingerprint
from gpuflow.inputs.paths import resolve
from gpuflow.inputs.settings import MappingOr, TextOrArray
from gpuflow.inputs.stacks import Stack, StackSettings, open_stack
from gpuflow.keys import Model
from gpuflow.linalg.containers import plain_array
from gpuflow.linalg.masks.keys import IN_ENTRIES, MOST_CELLS, Described, combined, described
from gpuflow.linalg.masks.tiles import Tiles


class MaskSettings(Model):
    """Give pattern or path, or for lengths and segments both."""

    pattern: Literal["full", "fixed", "window", "bigbird", "band", "lengths", "segments"] | None = (
        None
    )
    path: str | None = None
    """A Boolean array, or the whole numbers of lengths or segments, with any leading dimensions."""
    variable: str | None = None
    """Which member of that file."""
    array: Annotated[Any, WithJsonSchema({"not": {}})] = None
    """From Python only, in place of path."""
    per: Literal["entry", "block"] | None = None
    """What each element of that array stands for. Default: entry."""
    block: int | None = None
    """The side of a block. Default: 16."""
    causal: bool | None = None
    """Keep only the entries with column <= row."""
    local: int | None = None
    """Blocks in a window of the fixed pattern. Default: 4."""
    global_: int | None = Field(None, alias="global")
    """Block columns that every row keeps, in fixed and bigbird. Default: 1."""
    width: int | None = None
    """Blocks to each side of the diagonal, in window and bigbird. Default: 1."""
    random: int | None = None
    """More blocks in each row of bigbird. Default: 1."""
    seed: int | None = None
    """The seed that chooses those blocks. Default: 0."""
    before: int | None = None
    """Entries that a band keeps before the row's position. Default: all."""
    after: int | None = None
    """Entries that it keeps after that. Default: all."""
    align: Literal["start", "end"] | None = None
    """With end, the last row has the position of the last column. Default: start."""


OneMask = MappingOr[MaskSettings, TextOrArray]
MaskInput = Annotated[
    Annotated[list[OneMask], Tag("<list>")] | Annotated[OneMask, Tag("<other>")],
    Discriminator(lambda given: "<list>" if isinstance(given, list) else "<other>"),
]


@contextmanager
def refusing(*key: str | int) -> Iterator[None]:
    """`gpuflow.linalg` says what is wrong with a ValueError."""
    with blame(*key):
        try:
            yield
        except WorkflowError:
            raise
        except ValueError as error:
            raise WorkflowError(str(error)) from None


class OpenedMask(NamedTuple):
    mask: Described | None
    stacks: list[Stack]  # the Boolean arrays that it was read from
    paths: list[str]  # of all its arrays


def open_mask(key: str, given: Any, shape: tuple[int, int], folder: Path) -> OpenedMask:
    opened = OpenedMask(None, [], [])
    if given is None:
        return opened
    is_list, members = isinstance(given, list), []
    for number, member in enumerate(given if is_list else [given]):
        with refusing(key, *([number] if is_list else [])):
            members.append(described(_keys(member, folder, opened), shape))
    return opened._replace(mask=combined(members))


def _keys(member: Any, folder: Path, opened: OpenedMask) -> dict[str, Any]:
    """With its array, which is added to those of `opened`."""
    keys = {"path": member}
    if isinstance(member, MaskSettings):
        keys = {key.rstrip("_"): value for key, value in member if value is not None}
    sources = [keys.pop(key) for key in ("path", "array") if key in keys]
    if len(sources) > 1:
        raise WorkflowError("give path or array, not both")
    if not sources:
        return keys
    (source,), variable = sources, keys.pop("variable", None)
    if keys.get("pattern") not in IN_ENTRIES:
        stack = open_stack(StackSettings(path=source, variable=variable), folder)
        limits.require_within(stack.entries, MOST_CELLS, f"{stack.entries:,} entries are")
        opened.stacks.append(stack)
        opened.paths.extend(stack.paths)
        with reading("it", "."):
            return keys | {"array": stack.read([])}
    if not isinstance(source, str):
        return keys | {"array": plain_array(source)}
    opened.paths.append(url := resolve(source, folder))
    with reading(source, url), open_array(url, variable) as found:
        count = math.prod(found.shape)
        limits.require_within(count, limits.ARRAY_ENTRIES, f"{count:,} entries are")
        return keys | {"array": np.asarray(entries_of(found))}


def mask_digest(tiles: Tiles) -> str:
    """Of what is kept. Stores hold these, so the recipe must not change."""
    hasher = hashlib.sha256(repr(tuple(map(int, (*tiles.leading, *tiles.counts)))).encode())
    hasher.update(np.array([*tiles.runs, tiles.pattern], "<i8").tobytes())
    return f"#{hasher.hexdigest()[:32]}{fingerprint(tiles.patterns)}"
