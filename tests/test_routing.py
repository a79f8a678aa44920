"""The router and `Routing`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.inputs import array, normal, random_layer, routing_of, sample
from tests.targets import assert_close
from tpu_moe import fused_moe_gmm, reference, route


def check_route(target, logits, top_k, **options):
    routing = target.run(route, logits, top_k, **options)
    ids, weights = reference.route(logits, top_k, **options)
    assert (routing.ids.dtype, routing.weights.dtype) == (jnp.int32, jnp.float32)
    np.testing.assert_array_equal(routing.ids, ids)
    assert_close(routing.weights, weights, "float32")


TOP_K_SHAPES = [
    (33, 100, 7),
    (520, 1024, 10),
    (8, 16, 16),
    (40, 256, 8),
    (300, 384, 6),
    (24, 160, 6),
    (16, 64, 1),
]


@pytest.mark.parametrize(
    ("tokens", "num_experts", "top_k"), sample(TOP_K_SHAPES, on_kernels=3, interpreted=1)
)
def test_top_k(target, tokens, num_experts, top_k):
    # bfloat16 logits are full of ties.
    check_route(target, normal(np.random.default_rng(tokens), (tokens, num_experts), "bfloat16"), top_k)


ROUTERS = {
    "DeepSeek-V3": {"score": "sigmoid", "bias": True, "groups": (8, 4), "scale": 2.5},
    "DeepSeek-V4": {"score": "sqrtsoftplus", "bias": True, "scale": 1.5},
    "OLMoE": {"renormalize": False},
    "Llama-4": {"score": "sigmoid", "renormalize": False},
    "Kimi-K2": {"score": "sigmoid", "bias": True, "groups": (1, 1), "scale": 2.827},
    "softmax-in-groups": {"groups": (4, 2)},
    "groups-of-one": {"score": "sigmoid", "groups": (64, 9)},
}


@pytest.mark.parametrize("router", sample(ROUTERS, on_kernels=3))
def test_routers(target, router):
    rng, options = np.random.default_rng(0), dict(ROUTERS[router])
    if options.pop("bias", False):
        options["bias"] = normal(rng, 64, "float32", 0.1)
    check_route(target, normal(rng, (37, 64), "float32", 2.0), 6, valid=rng.random(37) < 0.8, **options)


@pytest.mark.parametrize("router", ["DeepSeek-V3", "DeepSeek-V4", "OLMoE"])
def test_replayed_choices_get_the_same_weights_and_gradient(router):
    rng, options = np.random.default_rng(0), dict(ROUTERS[router], backend="xla")
    options |= {"bias": normal(rng, 64, "float32", 0.1), "valid": rng.random((3, 5)) < 0.8}
    logits, cotangent = normal(rng, (3, 5, 64), "float32", 2.0), normal(rng, (3, 5, 6), "float32")

    @jax.jit
    def run(logits, ids):
        def loss(logits):
            routing = route(logits, 6, ids=ids, **options)
            return (routing.weights * cotangent).sum(), routing

        return jax.grad(loss, has_aux=True)(logits)

    chosen = run(logits, None)
    jax.tree.map(np.testing.assert_array_equal, run(logits, chosen[1].ids), chosen)


def test_replayed_choices_may_repeat_or_be_no_expert():
    logits, ids = jnp.log(jnp.array([[1.0, 2.0, 5.0]] * 3)), np.array([[0, 1, 0], [-1, 1, 0], [3, 2**40, -2]])
    routing = route(logits, 3, ids=ids)
    np.testing.assert_array_equal(routing.ids, [[0, 1, 0], [-1, 1, 0], [-1, -1, -1]])
    assert_close(routing.weights, np.array([[1 / 4, 1 / 2, 1 / 4], [0, 2 / 3, 1 / 3], [0, 0, 0]]), "float32")
    gradient = jax.grad(lambda logits: route(logits, 3, ids=ids).weights[:, 1].sum())(logits)
    assert_close(gradient, np.array([[-1 / 4, 1 / 4, 0], [-2 / 9, 2 / 9, 0], [0, 0, 0]]), "float32")
    with pytest.raises(ValueError, match=r"ids has shape \(3, 3\)"):
        route(logits, 2, ids=ids)


def route_one(target, logits, top_k, dtype="float32", bias=None, **options):
    bias = None if bias is None else array(bias, "float32")
    routing = target.run(route, array([logits], dtype), top_k, bias=bias, **options)
    return np.asarray(routing.ids)[0].tolist(), np.asarray(routing.weights)[0]


def test_no_expert_is_picked_twice(target):
    assert route_one(target, [0, 0, 0, 0], 3, bias=[-np.inf, -np.inf, 0, -np.inf])[0] == [2, 0, 1]


def test_renormalising_underflowed_scores_is_finite(target):
    ids, weights = route_one(target, [-200] * 4, 2, score="sigmoid", bias=[4, 3, 2, 1])
    assert ids == [0, 1] and np.isfinite(weights).all()


def test_the_bias_never_touches_the_weight(target):
    _, weights = route_one(target, [-18, -19, -30, -30], 2, score="sigmoid", bias=[12, 12, 0, 0])
    np.testing.assert_allclose(weights, [0.731059, 0.268941], rtol=1e-5)


def test_a_group_ranks_by_its_best_two(target):
    bias = [0.4, -0.4, 0.2, 0.2, -0.5, -0.5, -0.5, -0.5]
    assert route_one(target, [0] * 8, 2, score="sigmoid", bias=bias, groups=(4, 1))[0] == [2, 3]


@pytest.mark.parametrize(("logits", "dtype"), [([7, 8, 9, 0], "bfloat16"), ([17, 18, 20, 0], "float32")])
def test_a_saturated_sigmoid_makes_no_ties(target, logits, dtype):
    assert route_one(target, logits, 1, dtype, score="sigmoid")[0] == [2]


def test_ties_go_to_the_lowest_id_whatever_the_sign_of_zero(target):
    assert route_one(target, [-0.0, 0.0, -0.0, 0.0], 3)[0] == [0, 1, 2]


@pytest.mark.parametrize("logits", [[np.nan] * 4, [1, np.nan, -np.inf, np.inf], [-np.inf] * 4])
def test_ids_are_distinct_whatever_the_logits(target, logits):
    ids, _ = route_one(target, logits, 3)
    assert len(set(ids)) == 3 and set(ids) <= {0, 1, 2, 3}


def test_no_tokens():
    routing = route(jnp.zeros((0, 8)), 2)
    assert routing.ids.shape == routing.weights.shape == (0, 2)


def test_token_counts_leave_out_routes_with_no_expert():
    counts = routing_of([[0, 2], [2, -1], [4, 2]], 1.0).token_counts(4)
    assert counts.dtype == jnp.int32 and counts.tolist() == [1, 0, 3, 0]


def test_remap_moves_and_drops_experts():
    assert routing_of([[0, 1], [2, -1], [3, 0]], 1.0).remap([2, -1, 0]).ids.tolist() == [
        [2, -1],
        [0, -1],
        [-1, 2],
    ]


def test_remap_spreads_tokens_over_redundant_experts():
    x, experts, routing = random_layer(0, "float32")
    held = np.array([3, 0, 1, 0, 2, 0])
    remapped = routing.remap([[1, 3, 5], [-1, 2, -1], [4, -1, -1], [0, -1, -1]])
    y = fused_moe_gmm(x, jax.tree.map(lambda a: a[held], experts), remapped)
    assert_close(y, reference.fused_moe_gmm(x, experts, routing), "float32")

    counts = routing_of(np.zeros((12, 1)), 1.0).remap([[1, -1, 3, 5]]).token_counts(6)
    assert counts.tolist() == [0, 4, 0, 4, 0, 4]
