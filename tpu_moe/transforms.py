"""How an operation meets `jax.grad` and `jax.vmap`, so that neither ever reaches a kernel.

A call is one JAX primitive, which lowers to its function's own program. `jax.custom_vjp` would not do:
it lets `vmap` in first, and `grad(vmap(layer))` would then hold a weight gradient for each example.
"""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.tree_util import Partial

Rule = Callable[..., tuple[Any, Partial]]
"""`rule(wanted, *arguments)` gives the result and `backward`, as `jax.vjp` does.

`wanted` is the arguments with a flag for each array: whether its gradient is asked for. `backward` holds the
arrays that are saved. It takes the result's gradient, and returns one for each argument, where None is zero.
"""

NO_GRADIENT = "; pass its arguments through jax.lax.stop_gradient"


@dataclass(frozen=True, eq=False, repr=False)
class Operation:
    """A function of pytrees of arrays.

    Attributes:
        gradient: Its `Rule`, or how the error that it cannot be differentiated goes on.
        per_token: The positions of the arguments that may all have one more leading axis. `vmap` over only
            those is a single call; any other is a loop.
        context: Gives, for the arguments, what every pass is traced inside.
    """

    name: str
    function: Callable[..., Any]
    gradient: Rule | str
    per_token: Sequence[int] = ()
    context: Callable[[Any], AbstractContextManager[Any]] = nullcontext

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *arguments: Any) -> Any:
        with self.context(arguments):
            jaxpr, shapes = jax.make_jaxpr(self.function, return_shape=True)(*arguments)
        if any(isinstance(constant, jax.core.Tracer) for constant in jaxpr.consts):
            raise TypeError("activation closes over a traced array; give it Python numbers only")
        leaves, structure = jax.tree.flatten(arguments)
        results = _call_p.bind(*leaves, operation=self, jaxpr=jaxpr, structure=structure)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def pass_of_gradient(self, function: Callable[..., Any]) -> "Operation":
        refusal = " twice; pass its gradient through jax.lax.stop_gradient"
        return dataclasses.replace(self, function=function, gradient=refusal, per_token=())


def _run(*leaves: Array, jaxpr: ClosedJaxpr, **_: Any) -> Sequence[Array]:
    live = partial_eval.dce_jaxpr(jaxpr.jaxpr, [True] * len(jaxpr.out_avals), instantiate=True)[0]
    return jaxpr_as_fun(ClosedJaxpr(live, jaxpr.consts))(*leaves)


def _result_types(*_: Any, jaxpr: ClosedJaxpr, **params: Any) -> tuple[Any, Any]:
    # A kernel's own references never leave the call: lowering turns them into values.
    effects = {effect for effect in jaxpr.effects if type(effect).__name__ != "InternalMutableArrayEffect"}
    return jaxpr.out_avals, effects


def _batch(
    leaves: Sequence[Array],
    axes: Sequence[int | None],
    *,
    operation: Operation,
    structure: Any,
    **params: Any,
) -> tuple[Sequence[Array], list[int]]:
    mapped = {i: jnp.moveaxis(leaves[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}
    numbered = structure.unflatten(range(len(leaves)))
    per_token = jax.tree.leaves([numbered[position] for position in operation.per_token])

    def with_leaves(new: dict[int, Array]) -> list[Array]:
        return [new.get(i, leaf) for i, leaf in enumerate(leaves)]

    if set(mapped) <= set(per_token):
        size = len(next(iter(mapped.values())))
        mapped |= {i: lax.broadcast(leaves[i], [size]) for i in per_token if i not in mapped}
        results = jax.tree.leaves(operation(*structure.unflatten(with_leaves(mapped))))
    else:
        params |= {"operation": operation, "structure": structure}
        results = lax.map(lambda example: _call_p.bind(*with_leaves(example), **params), mapped)
    return results, [0] * len(results)


def _linearize(
    leaves: Sequence[Array], tangents: Sequence[Any], *, operation: Operation, structure: Any, **_: Any
) -> tuple[list[Array], list[Any]]:
    """Runs the forward pass. The tangents go through a primitive whose transpose is the backward pass."""
    rule = operation.gradient
    if isinstance(rule, str):
        raise NotImplementedError(f"tpu_moe.{operation.name} cannot be differentiated{rule}")
    is_wanted = [_is_float(a) and not isinstance(t, ad.Zero) for a, t in zip(leaves, tangents, strict=True)]
    traced: dict[str, Any] = {}

    def forward(*arguments: Any) -> tuple[Any, list[Array]]:
        result, backward = rule(structure.unflatten(is_wanted), *arguments)
        arrays, traced["backward"] = jax.tree.flatten(backward)
        # XLA's partitioner crashes on an empty array that passes from one shard_map to the next.
        traced["empty"] = [None if array.size else jax.typeof(array) for array in arrays]
        saved = [array for array in arrays if array.size]
        # An argument that is saved must not become a result too, which would copy it.
        positions = {id(leaf): i for i, leaf in enumerate(jax.tree.leaves(arguments))}
        traced["positions"] = [positions.get(id(array)) for array in saved]
        return result, [array for array in saved if id(array) not in positions]

    result, computed = operation.pass_of_gradient(forward)(*structure.unflatten(leaves))
    saved = [computed.pop(0) if i is None else leaves[i] for i in traced["positions"]]
    results, result_structure = jax.tree.flatten(result)

    def backward(saved: list[Array], cotangents: list[Array | None]) -> list[Array | None]:
        arrays = [saved.pop(0) if aval is None else ad.zeros_like_aval(aval) for aval in traced["empty"]]
        gradients = traced["backward"].unflatten(arrays)(jax.tree.unflatten(result_structure, cotangents))
        flat: list[Array | None] = []
        for argument, gradient in zip(structure.children(), gradients, strict=True):
            flat += [None] * argument.num_leaves if gradient is None else argument.flatten_up_to(gradient)
        return [gradient for gradient, wanted in zip(flat, is_wanted, strict=True) if wanted]

    outputs = _tangent_p.bind(
        *saved,
        *(tangent for tangent, wanted in zip(tangents, is_wanted, strict=True) if wanted),
        backward=operation.pass_of_gradient(backward),
        num_saved=len(saved),
        types=tuple(jax.typeof(array).to_tangent_aval() for array in results),
    )
    return results, [
        t if _is_float(a) else ad.Zero(jax.typeof(t)) for a, t in zip(results, outputs, strict=True)
    ]


def _is_float(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _transpose(
    cotangents: Sequence[Any], *operands: Any, backward: Operation, num_saved: int, types: Sequence[Any]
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


def _refuse_forward_mode(*_: Any, backward: Operation, **params: Any) -> Any:
    raise NotImplementedError(
        f"tpu_moe.{backward.name} has no forward mode (jax.jvp, jax.jacfwd); "
        "use jax.grad, jax.vjp or jax.jacrev"
    )


_call_p = Primitive("tpu_moe_call")
_call_p.multiple_results = True
_call_p.is_high = lambda *_, **params: False  # type: ignore[method-assign]  # lowering expands the body
_call_p.def_impl(_run)
_call_p.def_effectful_abstract_eval(_result_types)
mlir.register_lowering(_call_p, mlir.lower_fun(_run, multiple_results=True))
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
