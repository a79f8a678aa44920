"""`Call`: a function as one JAX primitive, so that `jax.grad` and `jax.vmap` never reach its kernels.

It is `jax.custom_vjp` with a batching rule of its own, which JAX's public API cannot express: `custom_vjp`
lets `vmap` in first, so `grad(vmap(layer))` would hold a weight gradient for each example.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from tpu_moe.gradient_sums import Carried, map_leaves


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Call:
    """A function of pytrees of arrays. Any array may be `Carried`; the functions here see it bare.

    Attributes:
        forward: `forward(wanted, *arguments)` gives the result and the residuals. `wanted` is the arguments
            with a `ShapeDtypeStruct` for each gradient that is asked for, and None for the other arrays.
        backward: `backward(wanted, residuals, cotangent)` gives a gradient for each argument. None is zeros.
        refusal: The end of the error message that `jax.grad` gets when there is no `backward`.
        batched: The positions of the arguments that may all have one more leading axis. `vmap` over only
            those is a single call; any other is a loop.
        context: Gives what every pass is traced inside.
        export_error: Why it must not be exported for an accelerator, if it must not.
        has_kernels: Whether it launches kernels, which XLA cannot partition over devices.
    """

    name: str
    function: Callable[..., Any]
    forward: Any = None
    backward: Any = None
    refusal: str = "; pass its arguments through jax.lax.stop_gradient"
    batched: Sequence[int] = ()
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    export_error: str | None = None
    has_kernels: bool = False

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *arguments: Any) -> Any:
        with self.context():
            jaxpr, shapes = jax.make_jaxpr(lambda *a: self.function(*_bare(a)), return_shape=True)(*arguments)
        if any(isinstance(constant, jax.core.Tracer) for constant in jaxpr.consts):
            raise TypeError("activation closes over a traced array; give it Python numbers only")
        leaves, structure = jax.tree.flatten(arguments)
        results = _call_p.bind(*leaves, call=self, jaxpr=jaxpr, structure=structure)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def pass_of_gradient(self, function: Callable[..., Any]) -> "Call":
        refusal = " twice; pass its gradient through jax.lax.stop_gradient"
        return dataclasses.replace(self, function=function, backward=None, refusal=refusal, batched=())


def _bare(tree: Any) -> Any:
    return map_leaves(lambda leaf: leaf.array if isinstance(leaf, Carried) else leaf, tree)


def _run(*leaves: Array, jaxpr: ClosedJaxpr, **_: Any) -> Sequence[Array]:
    return jaxpr_as_fun(jaxpr)(*leaves)


def _lower(context: Any, *operands: Any, call: Call, **params: Any) -> Any:
    module = context.module_context
    if call.export_error and module.lowering_parameters.for_export and set(module.platforms) != {"cpu"}:
        raise ValueError(call.export_error)
    run = functools.partial(_run, **params)
    # Several devices outside any shard_map: only jit's own shardings name the mesh, and no trace sees
    # those. Each device then does all of the work.
    if call.has_kernels and (devices := getattr(module.axis_context, "num_devices", 1)) > 1:
        chip = jax.sharding.get_abstract_mesh().abstract_device
        mesh = AbstractMesh((devices,), ("devices",), abstract_device=chip)
        run = jax.shard_map(run, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    return mlir.lower_fun(run, multiple_results=True)(context, *operands)


def _result_types(*_: Any, jaxpr: ClosedJaxpr, **params: Any) -> tuple[Any, Any]:
    # A kernel's own references never leave the call: lowering turns them into values.
    effects = {effect for effect in jaxpr.effects if type(effect).__name__ != "InternalMutableArrayEffect"}
    return jaxpr.out_avals, effects


def _batch(
    leaves: Sequence[Array], axes: Sequence[int | None], *, call: Call, structure: Any, **params: Any
) -> tuple[Sequence[Array], list[int]]:
    mapped = {i: jnp.moveaxis(leaves[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}
    numbered = structure.unflatten(range(len(leaves)))
    batched = jax.tree.leaves([numbered[position] for position in call.batched])

    def with_leaves(new: dict[int, Array]) -> list[Array]:
        return [new.get(i, leaf) for i, leaf in enumerate(leaves)]

    if set(mapped) <= set(batched):
        size = len(next(iter(mapped.values())))
        mapped |= {i: lax.broadcast(leaves[i], [size]) for i in batched if i not in mapped}
        results = jax.tree.leaves(call(*structure.unflatten(with_leaves(mapped))))
    else:
        params |= {"call": call, "structure": structure}
        results = lax.map(lambda example: _call_p.bind(*with_leaves(example), **params), mapped)
    return results, [0] * len(results)


def _linearize(
    leaves: Sequence[Array], tangents: Sequence[Any], *, call: Call, structure: Any, **_: Any
) -> tuple[list[Array], list[Any]]:
    """Runs the forward pass. The tangents go through a primitive whose transpose is the backward pass."""
    if call.backward is None:
        raise NotImplementedError(f"tpu_moe.{call.name} cannot be differentiated{call.refusal}")
    perturbed = [i for i, t in enumerate(tangents) if _is_float(leaves[i]) and not isinstance(t, ad.Zero)]
    numbered = structure.unflatten(range(len(leaves)))
    sources = _bare(numbered)
    targets = map_leaves(lambda i: i.carrier if isinstance(i, Carried) else i, numbered)

    def gradient_type(source: int, target: int) -> jax.ShapeDtypeStruct | None:
        # One float16 part of a sum may overflow. A bfloat16 part is as good as the layer's result.
        like = leaves[target if leaves[source].dtype == jnp.float16 else source]
        return jax.ShapeDtypeStruct(like.shape, like.dtype) if target in perturbed else None

    wanted = jax.tree.map(gradient_type, sources, targets)
    traced: dict[str, Any] = {}

    def forward(*arguments: Any) -> tuple[Any, list[Array]]:
        result, residuals = call.forward(wanted, *arguments)
        arrays, traced["structure"] = jax.tree.flatten(residuals)
        # XLA's partitioner crashes on an empty array that passes from one shard_map to the next.
        traced["empty"] = [None if array.size else jax.typeof(array) for array in arrays]
        saved = [array for array in arrays if array.size]
        # An argument that is saved must not become a result too, which would copy it.
        positions = dict(zip(map(id, jax.tree.leaves(arguments)), jax.tree.leaves(sources), strict=True))
        traced["positions"] = [positions.get(id(array)) for array in saved]
        return result, [array for array in saved if id(array) not in positions]

    result, computed = call.pass_of_gradient(forward)(*structure.unflatten(leaves))
    saved = [computed.pop(0) if i is None else leaves[i] for i in traced["positions"]]
    results, result_structure = jax.tree.flatten(result)

    def backward(saved: list[Array], cotangents: list[Array | None]) -> list[Array | None]:
        arrays = [saved.pop(0) if aval is None else ad.zeros_like_aval(aval) for aval in traced["empty"]]
        residuals, cotangent = (
            traced["structure"].unflatten(arrays),
            jax.tree.unflatten(result_structure, cotangents),
        )
        gradients, prefix = jax.tree.flatten(
            tuple(call.backward(wanted, residuals, cotangent)), is_leaf=lambda node: node is None
        )
        pairs = zip(prefix.flatten_up_to(targets), gradients, strict=True)  # type: ignore[attr-defined]
        by_leaf = {target: gradient for target, gradient in pairs if gradient is not None}
        return [by_leaf.get(i) for i in perturbed]

    outputs = _tangent_p.bind(
        *saved,
        *(tangents[i] for i in perturbed),
        backward=call.pass_of_gradient(backward),
        num_saved=len(saved),
        types=tuple(jax.typeof(array).to_tangent_aval() for array in results),
    )
    return results, [
        t if _is_float(a) else ad.Zero(jax.typeof(t)) for a, t in zip(results, outputs, strict=True)
    ]


def _is_float(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _transpose(
    cotangents: Sequence[Any], *operands: Any, backward: Call, num_saved: int, types: Sequence[Any]
) -> list[Any]:
    cotangents = [
        None if aval.dtype == jax.dtypes.float0 else ad.instantiate_zeros(cotangent)
        for cotangent, aval in zip(cotangents, types, strict=True)
    ]
    gradients = zip(backward(list(operands[:num_saved]), cotangents), operands[num_saved:], strict=True)
    return [None] * num_saved + [
        gradient.reshape(tangent.aval.shape).astype(tangent.aval.dtype)
        if gradient is not None and ad.is_undefined_primal(tangent)
        else None
        for gradient, tangent in gradients
    ]


def _refuse_forward_mode(*_: Any, backward: Call, **params: Any) -> Any:
    raise NotImplementedError(
        f"tpu_moe.{backward.name} has no forward mode (jax.jvp, jax.jacfwd); "
        "use jax.grad, jax.vjp or jax.jacrev"
    )


_call_p = Primitive("tpu_moe_call")
_call_p.multiple_results = True
_call_p.is_high = lambda *_, **params: False  # type: ignore[method-assign]  # lowering expands the body
_call_p.def_impl(_run)
_call_p.def_effectful_abstract_eval(_result_types)
mlir.register_lowering(_call_p, _lower)
batching.primitive_batchers[_call_p] = _batch
ad.primitive_jvps[_call_p] = _linearize

_tangent_p = Primitive("tpu_moe_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_impl(_refuse_forward_mode)
_tangent_p.def_abstract_eval(lambda *_, types, **params: types)
mlir.register_lowering(_tangent_p, _refuse_forward_mode)
batching.primitive_batchers[_tangent_p] = _refuse_forward_mode
ad.primitive_jvps[_tangent_p] = _refuse_forward_mode
ad.primitive_transposes[_tangent_p] = _transpose
