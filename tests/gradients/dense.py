"""The layer as dense float32 `jax.numpy`, which JAX differentiates by itself; and comparing gradients."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.inputs import normal
from tests.targets import assert_close
from tpu_moe import activations


def every_expert(experts, x):
    """`[T, E, H]` for `x[T, E, H]`."""

    def project(rows, matrix, bias):
        return jnp.einsum("tea,eab->teb", rows, matrix, precision="highest") + (0 if bias is None else bias)

    inputs = [project(x, experts.gate, experts.gate_bias)] if experts.gated else []
    activate = activations.resolve(experts.activation, gated=experts.gated)
    hidden = activate(*inputs, project(x, experts.up, experts.up_bias))
    return project(hidden, experts.down, experts.down_bias)


def layer(x, experts, routing, shared=None, expert_offset=0):
    shape, x = x.shape, x.reshape(-1, 1, x.shape[-1])
    ids, weights = (array.reshape(len(x), -1, 1) for array in (routing.ids, routing.weights))
    is_chosen = ids - expert_offset == jnp.arange(experts.num_experts)
    shares = jnp.where(is_chosen, weights, 0).sum(axis=1)[..., None]
    if routing.on_input:
        y = (is_chosen.any(axis=1)[..., None] * every_expert(experts, x * shares)).sum(axis=1)
    else:
        y = (shares * every_expert(experts, x + 0 * shares)).sum(axis=1)
    if shared is not None:
        shared, gate = shared if isinstance(shared, tuple) else (shared, jnp.ones(len(x)))
        gate = gate.reshape(-1, 1) * (1 if routing.valid is None else routing.valid.reshape(-1, 1))
        y += gate * every_expert(shared, jnp.repeat(x, shared.num_experts, axis=1)).sum(axis=1)
    return y.reshape(shape)


def is_float(array):
    return jnp.issubdtype(array.dtype, jnp.floating)


def in_float32(tree):
    return jax.tree.map(lambda a: np.asarray(a).astype(np.float32) if is_float(a) else a, tree)


def cotangent_like(tree, seed=100):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda a: normal(rng, a.shape, a.dtype), tree)


def pulled_back(function, arguments, cotangent):
    """`function(*arguments)`, and the gradients of all the float arguments, with None for the others."""

    def run(arguments, cotangent):
        result, pull_back = jax.vjp(function, *arguments)
        return result, jax.tree.map(lambda a: a if is_float(a) else None, pull_back(cotangent))

    return jax.jit(run)(arguments, cotangent)


def expected(function, arguments, cotangent):
    return pulled_back(function, *in_float32((arguments, cotangent)))


def assert_trees_close(actual, wanted, dtype):
    """Each array as a whole; and matrices for each expert, so that an idle one must get exact zeros."""
    for (path, got), want in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(wanted), strict=True):
        assert got.shape == want.shape
        rows = len(got) if got.ndim > 1 and got.shape[-1] > 16 else 1
        try:
            assert_close(np.asarray(got).reshape(rows, -1), np.asarray(want).reshape(rows, -1), dtype)
        except AssertionError as error:
            error.add_note(f"in {jax.tree_util.keystr(path)}")
            raise
