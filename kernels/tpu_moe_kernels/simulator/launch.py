"""Runs a translated kernel on every subcore of its mesh."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tpu_moe_kernels.simulator.errors import KernelFault
from tpu_moe_kernels.simulator.hazards import RaceDetector
from tpu_moe_kernels.simulator.kernel import Kernel
from tpu_moe_kernels.simulator.memory import Buffer, Layout
from tpu_moe_kernels.simulator.refs import is_ref, space_of
from tpu_moe_kernels.simulator.source import has_native_type
from tpu_moe_kernels.simulator.subcore import Subcore
from tpu_moe_kernels.simulator.translate import Program


class Instructions(NamedTuple):
    """Operations executed, as the kernel wrote them: before the TPU compiler hoists or fuses any."""

    vector: int  # one for each register that an operation, load or store fills
    scalar: int  # with branches and waits
    dma: int  # started; an indirect one counts once, however many rows it moves


@dataclass(frozen=True)
class KernelRun:
    """One execution of a SparseCore kernel on one device."""

    name: str
    hbm_bytes_read: int
    hbm_bytes_written: int
    subcores: tuple[Instructions, ...]  # in the order of the kernel's mesh
    gathers_in_flight: int  # the most indirect DMAs from HBM that one subcore had at once

    @property
    def instructions(self) -> Instructions:
        """The sum over the subcores."""
        return Instructions(*map(sum, zip(*self.subcores, strict=True)))

    def __repr__(self) -> str:
        return (
            f"KernelRun(name={self.name!r}, hbm_bytes_read={self.hbm_bytes_read}, "
            f"hbm_bytes_written={self.hbm_bytes_written}, instructions={self.instructions})"
        )


def launch(
    kernel: Kernel, program: Program, operands: Sequence[np.ndarray], allow_rewrites: bool
) -> tuple[list[np.ndarray], KernelRun]:
    """The outputs of `kernel`, and what it took to make them."""
    arguments, outputs = _bind(kernel, operands)
    races, subcores = RaceDetector(allow_rewrites), []
    num_cores, *subcore_axis = kernel.axes.values()
    with np.errstate(all="ignore"):
        for core in range(num_cores):
            races.begin_core()
            core_memory: dict[Any, Buffer] = {}
            running = {}
            for number, position in enumerate(np.ndindex(*subcore_axis)):
                subcores.append(subcore := Subcore(races, core_memory, number))
                running[f"subcore {(core, *position)}"] = program.run(subcore, core, *position, *arguments)
            _run_core(kernel, program, running, races)
    run = KernelRun(
        kernel.name,
        sum(subcore.hbm_bits_read for subcore in subcores) // 8,
        sum(subcore.hbm_bits_written for subcore in subcores) // 8,
        tuple(Instructions(subcore.vector, subcore.scalar, subcore.dmas) for subcore in subcores),
        max(subcore.most_gathers_in_flight for subcore in subcores),
    )
    return [buffer.contents() for buffer in outputs], run


def _bind(kernel: Kernel, operands: Sequence[np.ndarray]) -> tuple[list[Any], list[Buffer]]:
    """The program's arguments, and the buffers of its outputs."""

    def buffer(role: str, aval: Any, contents: np.ndarray | None = None, read_only: bool = False) -> Buffer:
        return Buffer(Layout(role, aval, space_of(aval), kernel.tensor_core_tiling), contents, read_only)

    initial = {output: operands[operand] for operand, output in kernel.aliases.items()}
    output_vars = kernel.arguments[len(operands) :][: kernel.num_outputs]
    outputs = [buffer(f"output {i}", var.aval, initial.get(i)) for i, var in enumerate(output_vars)]
    arguments: list[Any] = []
    for i, (var, operand) in enumerate(zip(kernel.arguments, operands, strict=False)):
        if not is_ref(var):
            arguments.append(operand.item() if has_native_type(var.aval) else operand)
        elif i in kernel.aliases:
            arguments.append(outputs[kernel.aliases[i]].view())
        else:
            arguments.append(buffer(f"operand {i}", var.aval, operand, read_only=True).view())
    return arguments + [output.view() for output in outputs], outputs


def _run_core(
    kernel: Kernel, program: Program, running: dict[str, Iterator[None]], races: RaceDetector
) -> None:
    """Takes each subcore of one SparseCore to the next barrier in turn, until all have ended."""
    while True:
        ended = []
        for name, steps in running.items():
            races.begin_turn(name)
            try:
                next(steps)
            except StopIteration:
                ended.append(name)
            except KernelFault as fault:
                raise KernelFault(
                    f"Kernel {kernel.name!r}, {name}{program.locate(fault)}: {fault}."
                ) from None
        if len(ended) == len(running):
            return
        if ended:
            raise KernelFault(
                f"Kernel {kernel.name!r}: deadlock: {ended[0]} ends while others wait at a barrier."
            )
        races.pass_barrier()
