"""The checks that no result depends on timing: between DMAs, subcores and a loop's iterations."""

from collections import defaultdict
from typing import Any

import numpy as np

from tpu_moe_kernels.simulator.errors import KernelFault
from tpu_moe_kernels.simulator.memory import NOWHERE, Buffer
from tpu_moe_kernels.simulator.refs import Space


def check_not_in_flight(buffer: Buffer, words: np.ndarray, writing: bool) -> None:
    """Refuses an access that a DMA in flight could come before or after."""
    if buffer.dmas_writing and np.count_nonzero(buffer.being_written[words]):
        cause = "overlapping writes: {} is written" if writing else "read before wait: {} is read"
        raise KernelFault(f"{cause.format(buffer.name)} while a DMA that writes it may be in flight")
    if writing and buffer.dmas_reading and np.count_nonzero(buffer.being_read[words]):
        raise KernelFault(
            f"write before wait: {buffer.name} is written while a DMA that reads it may be in flight"
        )


def check_distinct(buffer: Buffer, addresses: np.ndarray) -> None:
    """Refuses a scatter that names an address twice along its last axis."""
    ordered = np.sort(addresses)
    if np.count_nonzero((ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] != NOWHERE)):
        raise KernelFault(f"overlapping writes: one scatter names an element of {buffer.name} twice")


class RaceDetector:
    """Watches the memory that subcores share.

    A turn is what one subcore does between two barriers. Turns are simulated one after another, but
    on a chip a turn follows only those that its own SparseCore ran before the last barrier.
    """

    def __init__(self, allow_rewrites: bool) -> None:
        self.allow_rewrites = allow_rewrites
        self._subcores = [""]  # by turn; turn 0 stands for none
        self._core_start = self._barrier = 1
        self._concurrent = np.zeros(1, np.bool_)  # by turn: whether it may overlap the current one
        self._history: dict[Buffer, dict[str, np.ndarray]] = defaultdict(dict)  # a turn for each word

    def begin_core(self) -> None:
        self._core_start = self._barrier = len(self._subcores)

    def pass_barrier(self) -> None:
        self._barrier = len(self._subcores)

    def begin_turn(self, subcore: str) -> None:
        self._subcores.append(subcore)
        self._concurrent = np.ones(len(self._subcores), np.bool_)
        self._concurrent[[0, -1]] = self._concurrent[self._core_start : self._barrier] = False

    def access(self, buffer: Buffer, words: np.ndarray, kind: str) -> None:
        """Checks and records an access whose `kind` is "reads", "writes" or "adds to"."""
        turn = len(self._subcores) - 1
        history = self._history[buffer]
        in_hbm = buffer.layout.space is Space.HBM
        for earlier_kind, turns in history.items():
            # Reads commute with each other, and so do additions, which are atomic.
            if kind == earlier_kind and (kind != "writes" or (in_hbm and self.allow_rewrites)):
                continue
            earlier = turns[words]
            if not np.count_nonzero(earlier):
                continue
            if (clashes := earlier[self._concurrent[earlier]]).size:
                raise KernelFault(
                    f"race between subcores: this one {kind} an element of {buffer.name} that "
                    f"{self._subcores[clashes[0]]} {earlier_kind}"
                )
            # The wait for a copy to HBM may say that its source is free, and no more.
            if in_hbm and earlier_kind == "writes" and not self.allow_rewrites and (earlier == turn).any():
                cause = "overlapping writes" if kind == "writes" else "read back"
                raise KernelFault(
                    f"{cause}: this subcore {kind} an element of {buffer.name} that it has written, "
                    "and no wait orders the two"
                )
        if kind not in history:
            history[kind] = np.zeros(len(buffer.words), np.int32)
        # One concurrent turn is enough to catch any later access, so it keeps its place.
        earlier = history[kind][words]
        history[kind][words] = np.where(self._concurrent[earlier], earlier, turn)


class ParallelLoop:
    """Checks a `parallel_loop`'s promise that no iteration touches what another writes."""

    def __init__(self) -> None:
        self.iteration: Any = 0  # or an array of all the iterations, if they run at once
        self._accesses: dict[Buffer, list[tuple[np.ndarray, Any, int, bool]]] = defaultdict(list)
        self._written: dict[Buffer, None] = {}

    def record(self, buffer: Buffer, addresses: np.ndarray, rank: int, writing: bool) -> None:
        self._accesses[buffer].append((addresses, self.iteration, rank, writing))
        if writing:
            self._written[buffer] = None

    def check(self) -> None:
        for buffer in self._written:
            accesses = [
                (words, np.asarray(iteration)[..., *(None,) * rank], writing)
                for words, iteration, rank, writing in self._accesses[buffer]
            ]
            owners = np.full(len(buffer.words), -1, np.int32)
            for words, iteration, writing in accesses:
                if writing:
                    owners[words + 0 * iteration] = iteration
            owners[NOWHERE] = -1
            for words, iteration, _ in accesses:
                found = owners[words]
                if np.count_nonzero((found != iteration) & (found >= 0)):
                    raise KernelFault(
                        f"race between iterations: one iteration of a parallel_loop writes an element of "
                        f"{buffer.name} that another reads or writes"
                    )
