"""Reads checkpoints in stored format 1, that of version 0.1.0, into today's pytrees.

There, `Experts` had the fields `inputs` (gate and up, up alone, or the two fused), `output` and
`layer_index`. Each projection had a `matrix`, a `bias` and a `row_order`. A packed matrix held its own bias,
and only its arrays' shapes and dtypes told its layout.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from tpu_moe.parallel import ShardedExperts, cutting
from tpu_moe.weights import act_order, stored
from tpu_moe.weights.experts import Experts
from tpu_moe.weights.quantized import Quantized
from tpu_moe_kernels.gpu.hopper.layout import SLAB, SLICE, HopperLayout
from tpu_moe_kernels.interface.weight import Weight

Tree = TypeVar("Tree")


def migrate(saved: Any, like: Tree) -> Tree:
    """A tree like `like`, with the values of a checkpoint that version 0.1.0 wrote.

    Each `Experts` and `ShardedExperts` in it comes back as `unpack` would give it.

    Args:
        saved: The checkpoint as nested dicts and lists of arrays, as Orbax restores one with no target.
        like: The tree that the program which saved it builds today. Only its shapes, formats and activations
            are read, so it may come from `jax.eval_shape`.
    """

    def restore(path: tuple[Any, ...], node: Any) -> Any:
        try:
            found = saved
            for key in path:
                name = getattr(key, "name", getattr(key, "key", getattr(key, "idx", None)))
                found = found[str(name) if isinstance(found, Mapping) and name not in found else name]
            if isinstance(node, ShardedExperts):
                return _sharded(found, node)
            if isinstance(node, Quantized):
                return _from_plain_shapes(jax.tree.map(jnp.asarray, found), node)
            return _experts(found, node) if isinstance(node, Experts) else found
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(
                f"saved{jax.tree_util.keystr(path)} is not what version 0.1.0 stores for {node!r} "
                f"({type(error).__name__}: {error}); pass as like the tree that was saved"
            ) from error

    renamed = Experts | ShardedExperts | Quantized
    return jax.tree.map_with_path(restore, like, is_leaf=lambda node: isinstance(node, renamed))


def _sharded(saved: Any, like: ShardedExperts) -> Experts:
    shards, cut = _experts(saved["shards"], like.shards), like.cut
    if like.column_order is not None:
        # Format 1 did not keep the order of act-order columns. In any order they are the same experts.
        block_shapes = tuple(stored.format_of(matrix).block_shape for matrix in shards.matrices.values())
        cut = dataclasses.replace(cut, block_shapes=block_shapes)
    return cutting.join((shards, None), cut)


def _experts(saved: Any, like: Experts) -> Experts:
    saved = jax.tree.map(jnp.asarray, saved)
    plain, inputs = jax.eval_shape(Experts.unpack, like), jax.tree.leaves(saved["inputs"], _is_projection)
    templates = dict(plain.matrices)
    if like.gated and len(inputs) == 1:
        fused = jax.eval_shape(stored.unpack, like.parts["gate_up"]) if like.fused else templates["up"]
        templates = {"gate_up": fused, "down": templates["down"]}

    parts = {}
    for (name, template), projection in zip(templates.items(), [*inputs, saved["output"]], strict=True):
        parts[name], parts[f"{name}_bias"] = _projection(projection, template, name)
    experts = Experts.of_parts(parts, like.activation, saved.get("layer_index")).unpack()

    found, expected = (
        {jax.tree_util.keystr(path): a.shape for path, a in jax.tree.leaves_with_path(e.parts)}
        for e in (experts, plain)
    )
    if found != expected:
        raise ValueError(f"it holds {found}")
    return experts


def _is_projection(node: Any) -> bool:
    return isinstance(node, Mapping) and "matrix" in node


def _projection(saved: Any, template: Any, name: str) -> tuple[Any, Any]:
    arrays = dict(saved["matrix"]) if isinstance(saved["matrix"], Mapping) else {"values": saved["matrix"]}
    bias, (depth, width) = arrays.get("bias", saved.get("bias")), template.shape[-2:]
    if (arrays.get("scale") is not None) != isinstance(template, Quantized):
        raise ValueError(f"only one of the two has a quantised {name}")

    matrix: Any
    if not isinstance(template, Quantized):
        matrix = arrays["values"][..., :depth, :]
    elif arrays["values"].ndim > len(template.shape):
        matrix = _from_hopper(arrays, template)
    else:
        matrix = _from_plain_shapes(arrays, template)
    if name != "gate_up":
        # Floats may be padded. A quantised half of a fused matrix may have kept the whole of it.
        first = width if name == "up" and isinstance(matrix, Quantized) and matrix.shape[-1] > width else 0
        matrix, bias = (
            a if a is None else stored.take_columns(a, range(first, first + width)) for a in (matrix, bias)
        )
        if isinstance(matrix, Quantized):
            matrix = matrix.with_blocks(template.block_shape)
    if saved.get("row_order") is not None:
        matrix = act_order.unsort_rows((matrix, saved["row_order"]))
    return matrix, bias


def _from_hopper(arrays: dict[str, Any], template: Quantized) -> Any:
    """The arrays are those of today's layout, which only adds `extreme_scales`."""
    (depth, width), rows = template.shape[-2:], template.block_shape[0]
    if rows >= depth:
        layout = HopperLayout("channel")
    elif arrays["scale"].shape[-2:] == (-(-width // SLAB), -(-depth // SLICE)):
        layout = HopperLayout("slab")
    else:
        layout = HopperLayout("group", math.gcd(rows, SLICE))
    if (arrays["values"].dtype == jnp.uint32) != (jax.dtypes.itemsize_bits(template.format.codes) == 4):
        raise ValueError(f"its codes are not {template.format.codes}")
    fields = {name: arrays.get(name) for name in ("values", "scale", "zero_point", "global_scale")}
    return stored.unpack(Weight(**fields, depth=depth, width=width, format=template.format, layout=layout))  # type: ignore[arg-type]


def _from_plain_shapes(arrays: dict[str, Any], template: Quantized) -> Quantized:
    """Packing for a TPU may have split the scale blocks, and kept only the bits of narrow floats."""
    values, scale, format = arrays["values"], arrays["scale"], template.format
    if format.codes == jnp.float4_e2m1fn:
        values = values.view(format.codes)
    if values.dtype != format.codes:
        raise ValueError(f"its codes are {values.dtype}")
    block_shape = []
    for block, size, count in zip(format.block_shape, values.shape[-2:], scale.shape[-2:], strict=True):
        fitting = [b for b in (block, math.gcd(block, 128), 1, size) if -(-size // b) == count]
        if not fitting:
            raise ValueError(f"its scales have the shape {scale.shape}")
        block_shape.append(fitting[0])
    return Quantized.unchecked(
        values,
        scale.view(format.scale) if scale.dtype == jnp.uint8 else scale.astype(format.scale),
        **{name: arrays.get(name) for name in ("zero_point", "group_index", "global_scale")},
        block_shape=(block_shape[0], block_shape[1]),
        rounded_from=format.rounded_from,
    )
