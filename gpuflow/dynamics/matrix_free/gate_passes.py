"""Gates on qubits, sorted into as few passes of the CUDA kernel as will hold them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.kernels import Kernel, Struct

FEWEST_QUBITS = 8  # with fewer, a tile would not fill a warp
_HELD_BITS, _NONE = 3, -1
_LOW_BITS = 2  # that every tile has, so that it is read in runs of 64 bytes
_TILE_BITS = 11  # with more, too few blocks share a multiprocessor to overlap reading and working
_RESIDENT_THREADS = {False: 768, True: 512}  # with more, they would spill their registers
_ROUND = Struct(bits="int[3]", rising="int[3]", on_one="int[3]", on_two="int")
_ARGUMENTS = Struct(
    states="const Complex*",  # (points, columns, size)
    results="Complex*",
    added="const Complex*",  # to the results, or null
    before="const Complex*",  # (points or 1, size), or null
    after="const Complex*",
    entries="const Complex*",  # (points or 1, those of all the gates)
    rounds="const void*",
    offsets="int[8]",  # of the entries that a thread reads
    size="int",
    columns="int",
    tile_mask="int",
    round_count="int",
    before_stride="int",  # between points
    after_stride="int",
    entry_stride="int",
)

Bits = tuple[int, ...]  # of a gate, the slower index first


def kernel_for(tile_bits: int, pairs: bool) -> Kernel:
    threads = 2 ** (tile_bits - _HELD_BITS)
    macros = {"ARGUMENTS": _ARGUMENTS, "ROUND": _ROUND, "TILE_BITS": tile_bits, "NONE": _NONE}
    macros |= {"PAIRS": pairs, "BLOCKS": min(16, _RESIDENT_THREADS[pairs] // threads)}
    return Kernel(Path(__file__).with_name("gates.cu"), macros, threads, threads)


def _grouped(
    gates: Sequence[tuple[int, Bits]], room: int, given: set[int], may_share: bool
) -> list[tuple[set[int], list[tuple[int, Bits]]]]:
    """Groups of numbered gates, each on at most `room` bits, among them the given ones.

    A gate overtakes only those with which it has no bit in common.
    """
    groups = []
    while gates:
        bits, blocked = set(given), set[int]()
        taken: list[tuple[int, Bits]] = []
        waiting: list[tuple[int, Bits]] = []
        for gate in gates:
            fits = len(bits.union(gate[1])) <= room and blocked.isdisjoint(gate[1])
            (taken if fits else waiting).append(gate)
            bits.update(gate[1] if fits else ())
            blocked.update(() if fits and may_share else gate[1])
        groups.append((bits, taken))
        gates = waiting
    return groups


class _GatePass(NamedTuple):
    tile_mask: int
    offsets: list[int]
    rounds: Array  # as bytes, on the device
    round_count: int


class GatePasses:
    """The plan for gates on these bits, in this order. Their entries come one after another."""

    def __init__(self, gates: Sequence[Bits], qubits: int, backend: Backend) -> None:
        starts = np.cumsum([0, *(4 ** len(bits) for bits in gates)]).tolist()
        numbered, low = list(zip(starts, gates, strict=False)), set(range(_LOW_BITS))
        self._tile_bits = min(_TILE_BITS, qubits)
        self._backend, self._kernel = (
            backend,
            kernel_for(self._tile_bits, any(len(x) == 2 for x in gates)),
        )
        self._passes = [
            self._pass(*group, qubits) for group in _grouped(numbered, self._tile_bits, low, True)
        ]

    def __len__(self) -> int:
        return len(self._passes)

    def _pass(self, bits: set[int], gates: Sequence[tuple[int, Bits]], qubits: int) -> _GatePass:
        spare = [bit for bit in range(qubits) if bit not in bits]
        tile = sorted([*bits, *spare][: self._tile_bits])
        local = [(start, tuple(map(tile.index, own))) for start, own in gates]
        rounds = []
        for used, members in _grouped(local, _HELD_BITS, set(), False):
            on_one = {own[0]: start for start, own in members if len(own) == 1}
            on_two, pair = next((x for x in members if len(x[1]) == 2), (_NONE, ()))
            held = [*dict.fromkeys([*pair[::-1], *used, *reversed(range(len(tile)))])][:_HELD_BITS]
            rounds.append((held, sorted(held), [on_one.get(bit, _NONE) for bit in held], on_two))
        top = tile[-_HELD_BITS:]
        offsets = [
            sum((k >> j & 1) << bit for j, bit in enumerate(top)) for k in range(2**_HELD_BITS)
        ]
        table = self._backend.xp.asarray(np.array(rounds, _ROUND.dtype).view(np.uint8))
        return _GatePass(sum(1 << bit for bit in tile), offsets, table, len(rounds))

    def apply(
        self,
        entries: Array,
        states: Array,
        before: Array | None,
        after: Array | None,
        added: Array | None,
    ) -> Array:
        """after · gates · before · x + added, as new states (points, columns, n)."""
        launcher, (points, columns, size) = self._backend.launcher, states.shape
        assert launcher is not None
        results, last = self._backend.xp.empty_like(states), len(self) - 1
        for number, own in enumerate(self._passes):
            launcher.run(
                self._kernel,
                points * columns * size >> self._tile_bits,
                states=results if number else states,
                results=results,
                added=0 if added is None or number < last else added,
                before=0 if before is None or number else before,
                after=0 if after is None or number < last else after,
                entries=entries,
                **own._asdict(),
                size=size,
                columns=columns,
                before_stride=_stride(before),
                after_stride=_stride(after),
                entry_stride=_stride(entries),
            )
        return results


def _stride(rows: Array | None) -> int:
    return 0 if rows is None or len(rows) == 1 else int(rows.shape[1])
