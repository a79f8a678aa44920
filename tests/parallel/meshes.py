"""Ways to spread a layer over eight CPU devices, and a reader of the collectives in a program."""

import math
import re

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

import tpu_moe
from tests.inputs import normal, random_experts, random_layer

# The mesh's axes, then the token, expert and tensor axes. Each letter is one axis.
SHARDINGS = {
    "ep": ({"e": 8}, "", "e", ""),
    "tp": ({"t": 8}, "", "", "t"),
    "dp": ({"d": 8}, "d", "", ""),
    "dp_attention": ({"e": 8}, "e", "e", ""),
    "dp_ep": ({"d": 2, "e": 4}, "d", "e", ""),
    "dp_tp": ({"d": 2, "t": 4}, "d", "", "t"),
    "ep_tp": ({"e": 4, "t": 2}, "", "e", "t"),
    "dp_ep_tp": ({"d": 2, "e": 2, "t": 2}, "d", "e", "t"),
    "dp_attention_tp": ({"d": 2, "e": 2, "t": 2}, "de", "e", "t"),
    "tokens_on_every_axis": ({"d": 2, "e": 2, "t": 2}, "tde", "e", "t"),
    "two_expert_axes": ({"a": 2, "b": 2, "unused": 2, "t": 1}, "a", "ba", "t"),
}


def make_mesh(axes, explicit=False):
    devices = np.array(jax.devices("cpu")[: math.prod(axes.values())]).reshape(*axes.values())
    return Mesh(
        devices, tuple(axes), axis_types=(AxisType.Explicit if explicit else AxisType.Auto,) * len(axes)
    )


def spread(name, explicit=False, **options):
    axes, token, expert, tensor = SHARDINGS[name]
    return tpu_moe.Parallel(
        make_mesh(axes, explicit),
        token_axis=tuple(token),
        expert_axis=tuple(expert),
        tensor_axis=tuple(tensor),
        **options,
    )


def split(parallel, tree):
    """Per-token arrays as the attention before the layer leaves them."""
    return jax.device_put(tree, parallel.sharding(parallel.token_axes))


def awkward_layer(seed, dtype, tokens=13, hidden=24, intermediate=20, num_experts=11):
    """`(x, experts, routing, shared)` with sizes that no mesh divides, biases, padding and unknown ids."""
    x, experts, routing = random_layer(seed, dtype, tokens, hidden, intermediate, num_experts, 3, biases=True)
    rng = np.random.default_rng(seed)
    valid, ids = np.arange(tokens) != 2, np.array(routing.ids)
    ids[~valid], ids[1::4, 0] = -1, num_experts
    shared = random_experts(rng, 1, hidden, 10, dtype, biases=True), normal(rng, (tokens,), dtype)
    return x, experts, tpu_moe.Routing(ids, routing.weights, valid=valid), shared


def placed_shared(shared, parallel, **options):
    return tpu_moe.place(shared[0], parallel, shared=True, **options), shared[1]


def compiled_collectives(function, *arguments):
    """The sorted (kind, dtype, elements) of each collective that is left after XLA has partitioned."""
    text = jax.jit(function).lower(*arguments).compile().as_text()
    pattern = r"= (\S.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-\w+)(?:-start)?\("
    return sorted(
        (kind, dtype, math.prod(int(size) for size in shape.split(",") if size))
        for results, kind in re.findall(pattern, text)
        for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", results)
    )
