"""Lowers each simulated kernel to Mosaic as well, so that `simulate` refuses what lowering would."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import AbstractDevice, AbstractMesh

from tpu_moe_kernels._jax.simulation import lower_for_tpu_and_discard

_lowered: weakref.WeakKeyDictionary[Any, set[Hashable]] = weakref.WeakKeyDictionary()
"""For each kernel's jaxpr, the chips and parameters with which it has lowered. Programs share jaxprs."""


def check_lowering(
    chip: AbstractDevice,
    jax_rule: Callable[..., Any],
    ctx: Any,
    operands: Sequence[Any],
    params: Mapping[str, Any],
) -> None:
    """Raises what lowering a `pallas_call` or an `mpmd_map` for `chip` raises."""
    if params["interpret"]:
        return  # a chip would interpret it too
    body = params["jaxprs"][0] if "jaxprs" in params else params["jaxpr"]
    key = chip, *(value for name, value in sorted(params.items()) if name not in ("jaxpr", "jaxprs"))
    if key in _lowered.setdefault(body, set()):
        return
    mesh = jax.sharding.get_abstract_mesh()
    of_chips = AbstractMesh(mesh.axis_sizes, mesh.axis_names, mesh.axis_types, abstract_device=chip)
    with jax.sharding.use_abstract_mesh(of_chips):
        lower_for_tpu_and_discard(jax_rule, ctx, operands, params)
    _lowered[body].add(key)
