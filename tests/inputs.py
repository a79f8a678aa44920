"""Seeded inputs for the shared tests."""

import jax.numpy as jnp
import numpy as np
import pytest

import tpu_moe


def normal(rng, shape, dtype, scale=1.0):
    return jnp.asarray((scale * rng.standard_normal(shape, np.float32)).astype(jnp.dtype(dtype)))


def array(values, dtype):
    """Cast on the host, which spares a compilation for each shape."""
    return jnp.asarray(np.asarray(values).astype(jnp.dtype(dtype)))


def random_experts(rng, count, hidden, intermediate, dtype, *, gated=True, biases=False, gain=1.0, **options):
    """Experts whose gate and up values have a standard deviation of `gain`, for unit inputs."""
    gate, up = (normal(rng, (count, hidden, intermediate), dtype, gain * hidden**-0.5) for _ in range(2))
    down = normal(rng, (count, intermediate, hidden), dtype, intermediate**-0.5)
    if biases:
        widths = {"up_bias": intermediate, "down_bias": hidden} | (
            {"gate_bias": intermediate} if gated else {}
        )
        options |= {name: normal(rng, (count, width), dtype, 0.5) for name, width in widths.items()}
    return tpu_moe.Experts(gate if gated else None, up, down, **options)


def random_routing(rng, tokens, num_experts, top_k, *, skew=0.0, on_input=False):
    """Distinct experts for each token, drawn with probabilities that fall as `rank ** -skew`."""
    merit = rng.gumbel(size=(tokens, num_experts)) - skew * np.log(1 + rng.permutation(num_experts))
    ids = np.argsort(-merit, axis=1)[:, :top_k]
    return routing_of(ids, rng.uniform(0.2, 1.0, ids.shape), on_input)


def routing_of(ids, weights, on_input=False):
    ids = array(ids, "int32")
    return tpu_moe.Routing(ids, array(np.broadcast_to(weights, ids.shape), "float32"), on_input)


def random_layer(seed, dtype, tokens=12, hidden=128, intermediate=128, num_experts=4, top_k=2, **options):
    """`(x, experts, routing)`. Tests keep the default sizes where they can, and so share compilations."""
    rng = np.random.default_rng(seed)
    experts = random_experts(rng, num_experts, hidden, intermediate, dtype, **options)
    return normal(rng, (tokens, hidden), dtype), experts, random_routing(rng, tokens, num_experts, top_k)


def scalar_experts(triples, dtype, **options):
    """For each (g, u, d), an expert with only element [0, 0] set. On `unit_rows` it gives d·silu(g)·u."""
    weights = np.zeros((3, len(triples), 128, 128))
    weights[:, :, 0, 0] = np.transpose(triples)
    return tpu_moe.Experts(*(array(weight, dtype) for weight in weights), **options)


def experts_returning(values, dtype):
    return scalar_experts([(32, 1 / 32, value) for value in values], dtype)


def unit_rows(tokens, dtype, width=128, column=0):
    return array(np.eye(width)[np.broadcast_to(column, tokens)], dtype)


def sample(cases, on_kernels, interpreted=0):
    """Parameters: the first `on_kernels` are quick, and the first `interpreted` even on the interpreter."""
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else (case,)),
            marks=[pytest.mark.slow] * (i >= on_kernels) + [pytest.mark.versions] * (i < interpreted),
        )
        for i, case in enumerate(cases)
    ]
