"""One subcore's loads, stores, DMAs and semaphores. Translated kernels call these methods."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tpu_moe_kernels.simulator.alignment import Demand
from tpu_moe_kernels.simulator.bits import UNWRITTEN, bit_width
from tpu_moe_kernels.simulator.errors import KernelFault
from tpu_moe_kernels.simulator.hazards import ParallelLoop, RaceDetector, check_distinct, check_not_in_flight
from tpu_moe_kernels.simulator.memory import NOWHERE, Buffer, Layout, View
from tpu_moe_kernels.simulator.refs import Space


class _Hold(NamedTuple):
    """Words that a DMA in flight is using."""

    buffer: Buffer
    words: np.ndarray
    writing: bool

    def change(self, by: int) -> None:
        buffer = self.buffer
        if self.writing:
            buffer.dmas_writing += by
            buffer.being_written[self.words] = by > 0
        else:
            buffer.dmas_reading += by
            buffer.being_read[self.words] += by


@dataclass
class _Semaphore:
    owed: int = 0  # bits started, or signals sent, that no wait has yet taken
    holds: list[_Hold] = field(default_factory=list)
    gathers: int = 0  # indirect DMAs from HBM in flight


class Subcore:
    def __init__(self, races: RaceDetector, core_memory: dict[Any, Buffer], index: int) -> None:
        self.vector = self.scalar = self.dmas = self.hbm_bits_read = self.hbm_bits_written = 0
        self.most_gathers_in_flight = 0
        self._races, self._core_memory, self._index = races, core_memory, index
        self._semaphores: dict[tuple[Buffer, int], _Semaphore] = defaultdict(_Semaphore)
        self._loops: list[ParallelLoop] = []

    def allocate(self, layout: Layout) -> View:
        if layout.space.is_shared:
            if layout not in self._core_memory:
                self._core_memory[layout] = Buffer(layout)
            return self._core_memory[layout].view()
        buffer = self._core_memory[layout, self._index] = Buffer(layout)
        return buffer.view()

    def free(self, *views: View) -> None:
        """Ends the scope of some allocations, which no DMA may outlive."""
        buffers = [view.buffer for view in views]
        for (buffer, _), semaphore in self._semaphores.items():
            if semaphore.owed and (buffer in buffers or any(h.buffer in buffers for h in semaphore.holds)):
                raise KernelFault(
                    f"start with no wait: a scope ends while a DMA or signal on {buffer.name} is outstanding"
                )
        self._semaphores = defaultdict(_Semaphore, {k: s for k, s in self._semaphores.items() if s.owed})

    # Loads and stores

    def load(self, view: View) -> np.ndarray:
        return self._read(view, view.all(), view.addresses.ndim)

    def store(self, view: View, values: np.ndarray, add: bool) -> None:
        self._write(view, view.all(), view.addresses.ndim, values, add)

    def gather(self, view: View, indices: list[np.ndarray], mask: np.ndarray | None) -> np.ndarray:
        view.buffer.words[NOWHERE] = UNWRITTEN
        return self._read(view, view.pick(indices, mask), 1)

    def scatter(
        self, view: View, indices: list[np.ndarray], values: np.ndarray, mask: np.ndarray | None, add: bool
    ) -> None:
        addresses = view.pick(indices, mask)
        check_distinct(view.buffer, addresses)
        self._write(view, addresses, 1, values, add)

    def load_expanded(self, view: View, mask: np.ndarray) -> np.ndarray:
        return self.gather(view, [np.cumsum(mask, -1) - 1], mask)

    def store_compressed(self, view: View, values: np.ndarray, mask: np.ndarray, add: bool) -> None:
        self._write(view, view.pick([np.cumsum(mask, -1) - 1], mask), 1, values, add)

    def fetch_and_add(self, view: View, value: int, subcore: int) -> int:
        buffer = self._core_memory.get((view.buffer.layout, subcore))
        if buffer is None:
            raise KernelFault(f"fetch_and_add reaches {view.buffer.name} before subcore {subcore} has it")
        theirs = View(buffer, view.addresses, view.dtype)
        before = self.load(theirs)
        theirs.put(view.addresses, before + np.int32(value))
        return before.item()

    def _read(self, view: View, addresses: np.ndarray, rank: int) -> np.ndarray:
        self._touch(view, addresses, rank, writing=False)
        return view.get(addresses)

    def _write(self, view: View, addresses: np.ndarray, rank: int, values: np.ndarray, add: bool) -> None:
        if values.shape != addresses.shape:
            addresses, values = np.broadcast_arrays(addresses, values)
        self._touch(view, addresses, rank, writing=True)
        view.put(addresses, view.get(addresses) + values if add else values)

    def _touch(self, view: View, addresses: np.ndarray, rank: int, writing: bool) -> None:
        words = view.words_at(addresses)
        check_not_in_flight(view.buffer, words, writing)
        for loop in self._loops:
            loop.record(view.buffer, words, rank, writing)

    # parallel_loop

    def iterations_in_turn(self, indices: range) -> Iterator[int]:
        self._loops.append(loop := ParallelLoop())
        for loop.iteration, index in enumerate(indices):
            yield index
        self._loops.pop().check()

    def iterations_at_once(self, indices: range, depth: int) -> Iterator[np.ndarray]:
        """Yields all the indices together, along a new axis before those of `depth` enclosing loops."""
        if indices:
            self._loops.append(loop := ParallelLoop())
            loop.iteration = np.arange(len(indices), dtype=np.int32).reshape(-1, *(1,) * depth)
            yield loop.iteration * indices.step + indices.start
            self._loops.pop().check()

    # DMAs and semaphores

    def start_dma(
        self,
        source: View,
        target: View,
        bits: int,
        on_target: View | None,
        on_source: View | None,
        rows: View | np.ndarray | None = None,
        ignored_row: int | None = None,
        add: bool = False,
    ) -> None:
        """Copies at once, and holds both ends until the wait, so that no program can tell when."""
        origins, destinations = source.addresses, target.addresses
        holds = []
        if isinstance(rows, View):
            holds.append(_Hold(rows.buffer, rows.addresses, writing=False))
            rows = self.load(rows)
        if rows is not None:
            kept = slice(None) if ignored_row is None else rows != ignored_row
            if source.buffer.layout.space.is_shared:
                origins, destinations = source.pick([rows[kept]], None), destinations[kept]
            else:
                origins, destinations = origins[kept], target.pick([rows[kept]], None)
                if not (add or self._races.allow_rewrites):
                    check_distinct(target.buffer, rows[kept])
        if origins.shape != destinations.shape:  # one end reaches into the padding of its last tile
            common = tuple(slice(min(a, b)) for a, b in zip(origins.shape, destinations.shape, strict=True))
            origins, destinations = origins[common], destinations[common]

        holds += self._read_by_dma(source, origins)
        written = self._write_by_dma(target, destinations, add)
        if add:
            np.add.at(target.buffer.words.view(target.dtype), destinations, source.get(origins))
        else:
            target.put(destinations, source.get(origins))

        self.dmas += 1
        for hold in (*holds, written):
            hold.change(+1)
        semaphores = [self._semaphore(view) for view in (on_source, on_target) if view is not None]
        for semaphore in semaphores:
            semaphore.owed += bits
        semaphores[0].holds += holds
        semaphores[-1].holds.append(written)
        if rows is not None and source.buffer.layout.space is Space.HBM:
            semaphores[-1].gathers += 1
            in_flight = sum(semaphore.gathers for semaphore in self._semaphores.values())
            self.most_gathers_in_flight = max(self.most_gathers_in_flight, in_flight)

    def _read_by_dma(self, view: View, addresses: np.ndarray) -> list[_Hold]:
        buffer, words = view.buffer, view.words_at(addresses)
        if buffer.layout.space is Space.HBM:
            self.hbm_bits_read += addresses.size * bit_width(view.dtype)
        if buffer.read_only:
            return []
        check_not_in_flight(buffer, words, writing=False)
        if buffer.layout.space.is_shared:
            self._races.access(buffer, words, "reads")
        return [_Hold(buffer, words, writing=False)]

    def _write_by_dma(self, view: View, addresses: np.ndarray, add: bool) -> _Hold:
        buffer, words, space = view.buffer, view.words_at(addresses), view.buffer.layout.space
        if buffer.read_only:
            raise KernelFault(f"write to an input: {buffer.name} is not aliased to an output")
        if space is Space.HBM:
            self.hbm_bits_written += addresses.size * bit_width(view.dtype)
        may_overlap = (add and space.is_shared) or (space is Space.HBM and self._races.allow_rewrites)
        if not may_overlap:
            check_not_in_flight(buffer, words, writing=True)
        if space.is_shared:
            self._races.access(buffer, words, "adds to" if add else "writes")
        return _Hold(buffer, words, writing=True)

    def wait(self, view: View, amount: int) -> None:
        """DMAs finish in any order, so none is known to be done until all on its semaphore are."""
        semaphore = self._semaphore(view)
        if amount > semaphore.owed:
            raise KernelFault(
                f"wait with no start: a wait on {view.buffer.name} asks for more than was started "
                "or signalled, and would never end"
            )
        semaphore.owed -= amount
        if not semaphore.owed:
            for hold in semaphore.holds:
                hold.change(-1)
            semaphore.holds.clear()
            semaphore.gathers = 0

    def signal(self, view: View, amount: int) -> None:
        self._semaphore(view).owed += amount

    def read_semaphore(self, view: View) -> int:
        return self._semaphore(view).owed

    def _semaphore(self, view: View) -> _Semaphore:
        return self._semaphores[view.buffer, view.addresses.item()]

    @staticmethod
    def check_alignment(demand: Demand, value: int) -> None:
        if violation := demand.violation(value):
            raise KernelFault(violation)

    @staticmethod
    def check_multiple(value: Any, multiple: int) -> None:
        if value % multiple if type(value) is int else np.any(value % multiple):
            raise KernelFault(f"false promise: pl.multiple_of({value}, {multiple})")
