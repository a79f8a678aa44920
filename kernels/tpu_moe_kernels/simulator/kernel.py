"""A SparseCore kernel in one form, whichever of `pl.kernel` and `core_map` made it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc
from jax.extend.core import JaxprEqn, jaxprs_in_params

from tpu_moe_kernels._jax.simulation import expand_pipeline, inputs_of
from tpu_moe_kernels.simulator.errors import UnsupportedKernelError


@dataclass
class Kernel:
    name: str
    body: Any  # a jaxpr over the operands, then the outputs, then the scratch
    axes: dict[str, int]  # SparseCores, then subcores if it runs on vector subcores
    num_operands: int
    num_outputs: int
    aliases: dict[int, int]  # from operand to output
    tensor_core_tiling: bool
    hardware: Any  # the chip's `SparseCoreInfo`
    _pipelines: dict[int, Any] = field(default_factory=dict)

    @property
    def on_vector_subcores(self) -> bool:
        return len(self.axes) == 2

    @property
    def arguments(self) -> list[Any]:
        return inputs_of(self.body)

    @property
    def scratch(self) -> list[Any]:
        return self.arguments[self.num_operands + self.num_outputs :]

    def pipeline(self, eqn: JaxprEqn) -> Any:
        if id(eqn) not in self._pipelines:
            self._pipelines[id(eqn)] = expand_pipeline(eqn, self.axes)
        return self._pipelines[id(eqn)]

    def bodies(self, eqn: JaxprEqn) -> list[Any]:
        """The jaxprs that `eqn` may run."""
        if eqn.primitive.name == "emit_pipeline":
            return [self.pipeline(eqn)]
        return list(jaxprs_in_params(eqn.params))

    def equations(self, *enclosing: JaxprEqn) -> Iterator[tuple[JaxprEqn, ...]]:
        """Every equation, at any depth, each after those that enclose it."""
        for body in self.bodies(enclosing[-1]) if enclosing else [self.body]:
            for eqn in body.eqns:
                yield (*enclosing, eqn)
                yield from self.equations(*enclosing, eqn)


def parse_kernel(params: Mapping[str, Any], num_operands: int) -> Kernel | None:
    """Reads the parameters of an `mpmd_map` or a `core_map`; None if it uses no SparseCore."""
    meshes = params.get("meshes") or (params["mesh"],)
    if not any(isinstance(mesh, plsc.VectorSubcoreMesh | plsc.ScalarSubcoreMesh) for mesh in meshes):
        return None
    body, *others = params.get("jaxprs") or (params["jaxpr"],)
    name = params["name"] or body.debug_info.func_name
    if others:
        raise UnsupportedKernelError(f"Kernel {name!r}: several meshes in one kernel are not modelled.")
    return Kernel(
        name=name,
        body=body,
        axes=dict(meshes[0].shape),
        num_operands=num_operands,
        num_outputs=len(params.get("out_avals", ())),
        aliases=dict(params.get("input_output_aliases", {})),
        tensor_core_tiling=getattr(params["compiler_params"], "use_tc_tiling_on_sc", None) is not False,
        hardware=pltpu.get_tpu_info().sparse_core,
    )
