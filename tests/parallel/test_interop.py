"""`fused_moe_func` on weights laid out as tpu-inference lays them out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpu_moe
from tests.inputs import normal, random_layer
from tests.parallel.meshes import compiled_collectives, make_mesh
from tests.parallel.test_programs import lowered_collectives, readers
from tests.targets import Target, assert_close
from tpu_moe import reference
from tpu_moe.interop import fused_moe_func
from tpu_moe_kernels.simulator import chip_mesh

slow = pytest.mark.slow
DEFAULT_MESH = {"data": 2, "model": 4}
ATTENTION_MESH = {"data": 2, "attn_dp": 2, "attn_dp_expert": 1, "expert": 1, "model": 2}
TOKENS, TOP_K = 12, 3


def their_layout(experts, pieces, padded_hidden=None):
    """`(w1, w2, w1_scale, w2_scale, w1_bias, w2_bias)` for `pieces` tensor shards."""

    def interleave(gate, up):
        parts = np.stack([np.asarray(a).reshape(*a.shape[:-1], pieces, -1) for a in (gate, up)], axis=-2)
        padded = np.pad(parts, [(0, 0)] * (parts.ndim - 1) + [(0, -parts.shape[-1] % 128)])
        return padded.reshape(*gate.shape[:-1], -1)

    gate, up, down = experts.gate, experts.up, experts.down
    scales = biases = None, None
    if isinstance(down, tpu_moe.Quantized):
        scales = interleave(gate.scale, up.scale)[:, :, None], np.asarray(down.scale)[:, :, None]
        gate, up, down = gate.values, up.values, down.values
    if experts.down_bias is not None:
        biases = (
            interleave(experts.gate_bias, experts.up_bias)[:, None],
            np.asarray(experts.down_bias)[:, None],
        )
    w1 = np.pad(interleave(gate, up), [(0, 0), (0, (padded_hidden or gate.shape[1]) - gate.shape[1]), (0, 0)])
    return w1, down, *scales, *biases


def layer(tokens=TOKENS, hidden=32, activation="silu"):
    options = {"biases": True, "gain": 6.0, "activation": activation}
    x, experts, _ = random_layer(0, "float32", tokens, hidden, 64, num_experts=8, **options)
    return x, experts, normal(np.random.default_rng(1), (tokens, 8), "float32")


def call(x, experts, logits, mesh, use_ep, activation="silu", score="softmax", padded_hidden=None, **options):
    weights = their_layout(experts, 1 if use_ep else mesh.size // mesh.shape["data"], padded_hidden)
    return fused_moe_func(x, *weights, logits, TOP_K, True, mesh, use_ep, activation, score, **options)


def expected(x, experts, logits, **options):
    return reference.fused_moe_gmm(x, experts, tpu_moe.Routing(*reference.route(logits, TOP_K, **options)))


@pytest.mark.parametrize(
    ("use_ep", "block_shape", "explicit"),
    [
        pytest.param(False, (8, 1), True, marks=pytest.mark.versions),
        (True, None, False),
        pytest.param(False, (None, 1), False, marks=slow),
        pytest.param(False, None, False, marks=slow),
        pytest.param(True, (8, 1), True, marks=slow),
    ],
)
def test_their_layouts(use_ep, block_shape, explicit):
    x, experts, logits = layer()
    experts = experts if block_shape is None else experts.quantize("fp8", block_shape)
    y = call(x, experts, logits, make_mesh(DEFAULT_MESH, explicit), use_ep)
    assert_close(y, expected(x, experts, logits), "float32")
    assert y.sharding.shard_shape(y.shape) == (TOKENS // 2, 32)


@slow
@pytest.mark.parametrize(("use_ep", "version"), [(False, "v1"), (True, "v2")])
def test_under_the_simulator(use_ep, version):
    x, experts, logits = layer(hidden=128)
    experts, mesh = experts.quantize("fp8", (16, 1)), make_mesh({"data": 1, "model": 2})
    target = Target("tpu", emulated=True, chip="v7x", version=version)
    y = target.run_inside(tpu_moe.fused_moe_gmm, lambda: call(x, experts, logits, mesh, use_ep))
    assert_close(y, expected(x, experts, logits), "float32")


def test_any_token_count_a_padded_hidden_size_a_bias_and_padding_tokens():
    x, experts, logits = layer(tokens=7)
    bias = np.linspace(-1, 1, 8, dtype=np.float32)
    options = {"expert_score_correction_bias": bias, "num_valid_tokens": jnp.int32(5), "padded_hidden": 48}
    y = call(x, experts, logits, make_mesh(DEFAULT_MESH), True, score="sigmoid", **options)
    assert_close(
        y, expected(x, experts, logits, score="sigmoid", bias=bias, valid=np.arange(7) < 5), "float32"
    )


def test_ids_from_a_hash_table_take_their_weights_from_the_scores():
    x, experts, logits = layer(activation=tpu_moe.activations.ClampedSwiglu(10.0))
    ids = (np.arange(TOKENS)[:, None] + [0, 3, 5]) % 8
    weights = np.take_along_axis(np.sqrt(np.logaddexp(0, np.asarray(logits, np.float64))), ids, axis=1)
    weights = weights / weights.sum(axis=1, keepdims=True) * (np.arange(TOKENS) < 10)[:, None]
    options = {"hash_based_topk_indices": ids, "num_valid_tokens": jnp.array([10])}
    y = call(
        x,
        experts,
        logits,
        make_mesh(DEFAULT_MESH),
        True,
        "silu_and_mul_with_clamp",
        "sqrtsoftplus",
        **options,
    )
    assert_close(y, reference.fused_moe_gmm(x, experts, tpu_moe.Routing(ids, weights)), "float32")


def situ(gate, up):
    return 4 * np.tanh(gate / 4) / (1 + np.exp(-gate)) * 5 * np.tanh(up / 5)


@slow
@pytest.mark.parametrize(
    ("name", "ours"), [("gelu", "gelu_tanh"), ("swigluoai", "swigluoai"), ("situ:4:5", situ)]
)
def test_their_activation_names(name, ours):
    x, experts, logits = layer(activation=ours)
    y = call(x, experts, logits, make_mesh({"data": 1, "model": 1}), False, name)
    assert_close(y, expected(x, experts, logits), "float32")


@pytest.mark.parametrize("scatter", [True, pytest.param(False, marks=slow)])
def test_data_parallel_attention_in_fp8_and_in_chunks(scatter):
    x, experts, logits = layer()
    options = {"all_gather_fp8": True, "scatter_results": scatter, "moe_chunk_size": 2}
    y = call(x, experts, logits, make_mesh(ATTENTION_MESH), True, **options)
    assert_close(y, expected(reference.round_rows_to_fp8(x), experts, logits), "float32")
    assert y.sharding.shard_shape(y.shape) == (TOKENS // (4 if scatter else 2), 32)


@pytest.mark.parametrize("axes", [DEFAULT_MESH, pytest.param(ATTENTION_MESH, marks=slow)])
def test_a_deferred_all_reduce_is_finished_by_the_callers_psum(axes):
    x, experts, logits = layer()
    mesh = make_mesh(axes)
    finish = jax.shard_map(
        lambda part: jax.lax.psum(part, mesh.axis_names[1:]),
        mesh=mesh,
        in_specs=jax.P("data"),
        out_specs=jax.P("data"),
        check_vma=False,
    )
    y = jax.jit(lambda x: finish(call(x, experts, logits, mesh, False, defer_all_reduce=True)))(x)
    assert_close(y, expected(x, experts, logits), "float32")


def abstract_call(mesh, use_ep, tokens=512, **options):
    """The call and its arguments, for fp8 experts of I = 768, sharded as tpu-inference shards them."""

    def array(shape, dtype, *spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec)))

    def weight(shape, dtype, tensor_dimension):
        return array(shape, dtype, *[None] * (0 if use_ep else tensor_dimension), "model")

    columns = 2 * (768 if use_ep else 4 * 256)
    arguments = (
        array((tokens, 1024), jnp.bfloat16, "data"),
        weight((8, 1024, columns), jnp.float8_e4m3fn, 2),
        weight((8, 768, 1024), jnp.float8_e4m3fn, 1),
        weight((8, 16, 1, columns), jnp.float32, 3),
        weight((8, 12, 1, 1024), jnp.float32, 1),
        array((tokens, 8), jnp.float32, "data"),
    )

    def run(x, w1, w2, scale1, scale2, logits):
        return fused_moe_func(
            x, w1, w2, scale1, scale2, None, None, logits, 2, True, mesh, use_ep, "silu", "softmax", **options
        )

    return run, arguments


@pytest.mark.parametrize("use_ep", [False, pytest.param(True, marks=slow)])
def test_kernels_read_their_weights_in_place(use_ep):
    run, arguments = abstract_call(chip_mesh("v7x", DEFAULT_MESH), use_ep)
    traced = jax.jit(run).trace(*arguments)
    assert readers(traced.jaxpr.jaxpr, traced.jaxpr.jaxpr.invars[1:3]) == {"pallas_call"}
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert lowered_collectives(text) == [("all_reduce", "bf16", 256 * 1024)]


@slow
def test_the_partitioner_leaves_their_weights_where_they_are():
    run, arguments = abstract_call(make_mesh(DEFAULT_MESH), use_ep=False)
    assert [(kind, size) for kind, _, size in compiled_collectives(run, *arguments)] == [
        ("all-reduce", 256 * 1024)
    ]


def test_options_that_pick_a_kernel_change_nothing_and_chunks_do():
    def program(**options):
        run, arguments = abstract_call(make_mesh(DEFAULT_MESH), use_ep=True, **options)
        return jax.jit(run).lower(*arguments).as_text()

    assert (
        program(enable_rs_kernel=True, use_gmm_fused_rs_kernel=True, onehot_moe_permute_threshold=4096)
        == program()
    )
    assert lowered_collectives(program(moe_chunk_size=128)) == [("all_reduce", "bf16", 128 * 1024)] * 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation": "swish"}, "activation is 'swish'; use one of"),
        ({"scoring_fn": "tanh"}, "scoring_fn is 'tanh'"),
        ({"w1": np.ones((8, 32, 100), np.float32)}, "a w1 of 8 equal pieces"),
        ({"w2_bias": np.ones((8, 32), np.float32)}, r"w2_bias has shape \(8, 32\)"),
        ({"gating_output": np.ones((TOKENS, 4), np.float32)}, "gating_output has shape"),
        ({"hidden_states": np.ones((TOKENS, 40), np.float32)}, "hidden_states has shape"),
        ({"moe_chunk_size": -1}, "moe_chunk_size is -1"),
    ],
)
def test_wrong_arguments(changes, message):
    x, experts, logits = layer()
    w1, w2, *_ = their_layout(experts, 4)
    arguments = {
        "hidden_states": x,
        "w1": w1,
        "w2": w2,
        "gating_output": logits,
        "topk": 2,
        "renormalize": True,
    }
    arguments |= dict.fromkeys(("w1_scale", "w2_scale", "w1_bias", "w2_bias"))
    arguments |= {
        "mesh": make_mesh(DEFAULT_MESH),
        "use_ep": False,
        "activation": "silu",
        "scoring_fn": "softmax",
    }
    with pytest.raises(ValueError, match=message):
        fused_moe_func(**arguments | changes)
