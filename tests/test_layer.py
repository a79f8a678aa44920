"""`fused_moe_gmm` against the reference, on every back end."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import tpu_moe
from tests.inputs import normal, random_experts, random_layer, random_routing, routing_of, sample
from tests.targets import SIMULATED, as_floats, assert_close
from tpu_moe import Experts, activations, fused_moe_gmm, reference


@pytest.mark.versions
def test_layer(target):
    target.check(fused_moe_gmm, *random_layer(0, target.dtype))


@pytest.mark.versions
@pytest.mark.parametrize("simulated", SIMULATED, ids=str)
def test_layer_on_each_chip_and_kernel_version(simulated):
    test_layer(simulated)


@pytest.mark.dtypes("bfloat16", "float16", "float32")
def test_biases_in_each_dtype(target):
    target.check(fused_moe_gmm, *random_layer(1, target.dtype, biases=True))


@pytest.mark.parametrize("seed", sample(range(12), on_kernels=3))
@pytest.mark.slow
def test_random_shapes_skew_and_missing_experts(target, seed):
    rng = np.random.default_rng(seed)
    tokens, hidden, intermediate, num_experts = rng.integers([1, 8, 8, 1], [70, 300, 300, 12])
    experts = random_experts(rng, num_experts, hidden, intermediate, target.dtype, biases=seed % 2 == 1)
    top_k = rng.integers(1, num_experts + 1)
    routing = random_routing(rng, tokens, num_experts, top_k, skew=rng.choice([0, 1.2, 20]))
    missing = rng.choice([-1, num_experts, -(2**31), 2**31 - 1], routing.ids.shape)
    routing = routing_of(np.where(rng.random(missing.shape) < 0.2, missing, routing.ids), routing.weights)
    target.check(fused_moe_gmm, normal(rng, (tokens, hidden), target.dtype), experts, routing)


@pytest.mark.parametrize(
    ("hidden", "intermediate"), sample([(24, 160), (2880, 160), (160, 768), (1, 1), (131, 7)], on_kernels=2)
)
def test_widths_that_no_tile_divides(target, hidden, intermediate):
    x, experts, routing = random_layer(2, target.dtype, 5, hidden, intermediate, num_experts=2)
    y = target.check(fused_moe_gmm, x, experts, routing)
    assert np.all(as_floats(y)[:, -1] != 0)


def test_every_token_on_one_expert(target):
    x, experts, _ = random_layer(3, target.dtype, tokens=300)
    target.check(fused_moe_gmm, x, experts, routing_of(np.full((300, 1), 2), 1.0))


def test_a_token_may_name_an_expert_twice(target):
    x, experts, routing = random_layer(4, target.dtype)
    target.check(fused_moe_gmm, x, experts, routing_of(np.repeat(routing.ids[:, :1], 2, 1), routing.weights))


@pytest.mark.parametrize(
    ("activation", "gated"),
    sample(
        [
            ("gelu", True),
            ("relu2", False),
            (activations.SwigluStep(3.0), True),
            ("gelu_tanh", True),
            ("reglu", True),
            ("swigluoai", True),
            (activations.SwigluOai(limit=2.0, alpha=1.0), True),
            (activations.ClampedSwiglu(3.0), True),
            ("silu", False),
            ("gelu", False),
        ],
        on_kernels=3,
    ),
    ids=str,
)
def test_activations(target, activation, gated):
    target.check(fused_moe_gmm, *random_layer(5, target.dtype, activation=activation, gated=gated, gain=4.0))


@pytest.mark.parametrize(
    ("activation", "formula"),
    sample(
        [
            (jax.nn.relu, lambda gate, up: np.maximum(gate, 0) * up),
            (lambda gate, up: gate - 2 * up, lambda gate, up: gate - 2 * up),
            (jnp.tanh, lambda gate, up: np.tanh(gate) * up),
            (jnp.add, np.add),
        ],
        on_kernels=1,
    ),
)
def test_callable_activations(target, activation, formula):
    x, experts, routing = random_layer(6, target.dtype, activation=activation)
    expected = reference.fused_moe_gmm(x, random_layer(6, target.dtype, activation=formula)[1], routing)
    assert_close(target.run(fused_moe_gmm, x, experts, routing), expected, target.dtype)


def test_fused_weights_are_read_in_place(target):
    x, experts, routing = random_layer(7, target.dtype, biases=True)
    w1 = jnp.concatenate([experts.gate, experts.up], axis=2)
    w1_bias = jnp.concatenate([experts.gate_bias, experts.up_bias], axis=1)
    fused = target.pack(Experts.from_fused(w1, experts.down, w1_bias=w1_bias, w2_bias=experts.down_bias))

    y = target.run(fused_moe_gmm, x, fused, routing)
    assert_close(y, reference.fused_moe_gmm(x, experts, routing), target.dtype)
    assert any(leaf is w1 for leaf in jax.tree.leaves(fused))
    with target.active():
        assert "weight_copy" not in tpu_moe.explain(x, fused, routing)


@pytest.mark.decodes_weights
@pytest.mark.parametrize("format", sample([None, "int4", "mxfp4"], on_kernels=2))
def test_scan_over_a_stack_of_layers(target, format):
    x, _, routing = random_layer(8, target.dtype)
    layers = [random_layer(seed, target.dtype, biases=True)[1] for seed in range(3)]
    layers = [target.pack(experts if format is None else experts.quantize(format)) for experts in layers]
    stack = jax.tree.map(lambda *arrays: jnp.stack(arrays), *layers)

    def step(_, i):
        return None, fused_moe_gmm(x, stack.layer(i), routing, backend=target.backend)

    ys = target.run_inside(fused_moe_gmm, lambda: jax.lax.scan(step, None, jnp.arange(3))[1])
    for y, experts in zip(ys, layers, strict=True):
        assert_close(y, reference.fused_moe_gmm(x, experts, routing), target.dtype)


def test_shards_sum_to_the_whole(target):
    x, experts, routing = random_layer(9, target.dtype, num_experts=8, biases=True)
    total = 0
    for first in (0, 4):
        shard = jax.tree.map(lambda a, first=first: a[first : first + 4], experts)
        part = target.run(fused_moe_gmm, x, shard, routing, expert_offset=first, out_dtype=jnp.float32)
        assert part.dtype == jnp.float32
        assert_close(part, reference.fused_moe_gmm(x, shard, routing, expert_offset=first), target.dtype)
        total += part
    assert_close(total, reference.fused_moe_gmm(x, experts, routing), target.dtype)


@pytest.mark.versions
@pytest.mark.slow
def test_inside_the_callers_shard_map(target):
    x, experts, routing = random_layer(10, target.dtype)
    # JAX's GPU interpreter ends a kernel by checking every device's barriers, while other devices still run.
    count = 1 if target.backend == "hopper" and target.emulated else 2
    mesh = jax.sharding.Mesh(jax.devices()[:count], ("expert",))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P("expert"), P()), out_specs=P(), check_vma=True)
    def layer(x, shard, routing):
        offset = jax.lax.axis_index("expert") * shard.num_experts
        part = fused_moe_gmm(
            x, shard, routing, expert_offset=offset, out_dtype="float32", backend=target.backend
        )
        return jax.lax.psum(part, "expert")

    y = target.run_inside(fused_moe_gmm, lambda: layer(x, experts, routing))
    assert_close(y, reference.fused_moe_gmm(x, experts, routing), target.dtype)


@pytest.mark.parametrize(("count", "width", "gated"), sample([(1, 256, True), (2, 40, False)], on_kernels=1))
def test_shared_experts(target, count, width, gated):
    rng = np.random.default_rng(11)
    shared = random_experts(rng, count, 128, width, target.dtype, biases=True)
    shared = (shared, jnp.asarray(rng.random(12), jnp.float32)) if gated else shared
    target.check(fused_moe_gmm, *random_layer(11, target.dtype), shared=shared)


@pytest.mark.slow
@pytest.mark.decodes_weights
@pytest.mark.parametrize("format", [None, "fp8"])
def test_a_shared_expert_inside_the_routed_matmuls(target, format):
    rng = np.random.default_rng(12)
    x, experts, routing = random_layer(12, target.dtype)
    shared, gate = random_experts(rng, 1, 128, 128, target.dtype), jnp.asarray(rng.random(12), jnp.float32)
    if format is not None:
        experts, shared = experts.quantize(format), shared.quantize(format)
    # Id 4 means "no expert" until the shared one takes that place.
    routing = dataclasses.replace(routing, ids=routing.ids.at[0, 0].set(4), valid=jnp.arange(12) < 11)

    y = target.run(fused_moe_gmm, x, experts.append(shared), routing.with_shared(4, gate))
    assert_close(y, reference.fused_moe_gmm(x, experts, routing, shared=(shared, gate)), target.dtype)


@pytest.mark.slow
def test_padding_skips_the_shared_expert(target):
    x, experts, _ = random_layer(13, target.dtype)
    routing = tpu_moe.route(x[:, :4], 2, valid=np.arange(12) < 9)
    y = target.run(fused_moe_gmm, x.at[9:].set(jnp.nan), experts, routing, shared=experts)
    assert_close(y, reference.fused_moe_gmm(x, experts, routing, shared=experts), target.dtype)
    assert not as_floats(y)[9:].any()


@pytest.mark.slow
def test_a_mask_on_the_callers_own_routing_makes_padding(target):
    x, experts, routing = random_layer(13, target.dtype)
    valid = np.arange(12) < 9
    masked = dataclasses.replace(routing, valid=valid)
    dropped = routing_of(np.where(valid[:, None], routing.ids, -1), routing.weights)
    y = target.run(fused_moe_gmm, x.at[9:].set(jnp.nan), experts, masked)
    assert_close(y, reference.fused_moe_gmm(x, experts, dropped), target.dtype)
    assert_close(y, reference.fused_moe_gmm(x, experts, masked), target.dtype)
    np.testing.assert_array_equal(masked.token_counts(4), dropped.token_counts(4))


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_wide_integers_keep_their_high_bits(dtype):
    x, experts, routing = random_layer(13, "float32")
    far = dataclasses.replace(routing, ids=np.asarray(routing.ids, dtype) + 2**32)
    assert not fused_moe_gmm(x, experts, far).any()
    for offset in (2**32, dtype(2**32)):
        assert not fused_moe_gmm(x, experts, routing, expert_offset=offset).any()


@pytest.mark.slow
def test_weights_on_the_input_leave_the_biases_alone(target):
    x, experts, routing = random_layer(14, target.dtype, biases=True)
    target.check(fused_moe_gmm, x, experts, dataclasses.replace(routing, on_input=True))


@pytest.mark.slow
def test_leading_axes(target):
    x, experts, _ = random_layer(15, target.dtype)
    x = x.reshape(3, 4, 128)
    for logits in (x[..., :4], x.reshape(12, 128)[:, :4]):
        assert target.check(fused_moe_gmm, x, experts, tpu_moe.route(logits, 2)).shape == x.shape


def test_the_same_bits_on_every_run(target):
    arguments = random_layer(16, target.dtype)
    first, second = (as_floats(target.run(fused_moe_gmm, *arguments)) for _ in range(2))
    np.testing.assert_array_equal(first, second)


def test_vmap_on_xla():
    x, experts, routing = random_layer(17, "float32")
    xs, routings = jnp.stack([x, -x]), jax.tree.map(lambda a: jnp.stack([a, a[::-1]]), routing)
    ys = jax.vmap(lambda x, routing: fused_moe_gmm(x, experts, routing, backend="xla"))(xs, routings)
    assert_close(ys, reference.fused_moe_gmm(xs, experts, routings), "float32")


@pytest.fixture
def x64_in_every_thread():
    """`jax.enable_x64` would not reach the threads of JAX's GPU interpreter."""
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.mark.versions
@pytest.mark.slow
def test_with_64_bit_types_enabled(target, x64_in_every_thread):
    x, experts, routing = random_layer(18, target.dtype)
    ids = np.asarray(routing.ids).astype(np.int64)
    ids[0] += 2**32
    target.check(fused_moe_gmm, x, experts, tpu_moe.Routing(jnp.asarray(ids), routing.weights))


@pytest.mark.parametrize("tokens", sample([3, 1], on_kernels=1))
def test_padding_stays_padding_under_any_offset(target, tokens):
    x, experts, _ = random_layer(19, target.dtype, tokens)
    routings = [
        tpu_moe.Routing(
            np.zeros((tokens, 2), np.int32), np.ones((tokens, 2), np.float32), valid=np.zeros(tokens, bool)
        ),
        routing_of([[-1, -(2**31)]] * tokens, 1.0),
    ]
    for routing, offset in zip(routings * 2, (-1, -1, -3, 2**31 - 1), strict=True):
        assert not as_floats(
            target.run(fused_moe_gmm, x, experts, routing, expert_offset=jnp.int32(offset))
        ).any()


def test_padding_stays_padding_on_a_mesh_and_in_the_reorder():
    x, experts, _ = random_layer(19, "float32", 4)
    routing, rows = routing_of([[-1]] * 4, 1.0), np.arange(4)
    parallel = tpu_moe.Parallel(jax.sharding.Mesh(jax.devices("cpu")[:2], ("e",)), expert_axis="e")
    assert not fused_moe_gmm(x, experts, routing, expert_offset=jnp.int32(-1), parallel=parallel).any()
    assert not tpu_moe.ep_moe_pre_reorder(x, rows, routing.ids, None, jnp.int32(-1), 3).any()
