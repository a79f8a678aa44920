"""What a loaded block does, and the forms that its files may take."""

import contextlib
import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tqdm

import tpu_moe
from tests.checkpoints import tiny
from tests.targets import HAS_HOPPER_KERNELS
from tpu_moe.checkpoints import reader, staging
from tpu_moe.reference import relative_error
from tpu_moe_kernels.gpu import hopper

X = tiny.tokens()


@pytest.mark.versions
@pytest.mark.parametrize(
    ("shared", "for_tpu", "is_appended"),
    [(None, True, False), (tiny.I, True, True), (tiny.I, False, False), (48, True, False)],
)
def test_block_matches_the_reference(tmp_path, shared, for_tpu, is_appended):
    tensors = tiny.layer(shared=shared)
    with tpu_moe.simulate("v7x") if for_tpu else contextlib.nullcontext():
        block = tpu_moe.load_moe_block(tiny.save(tmp_path, tensors, tiny.with_shared(shared or 0)), 0)
    assert block.shared_is_appended == is_appended
    assert block.experts.num_experts == tiny.E + is_appended

    valid = np.arange(9) % 4 > 0
    padded = np.where(valid[:, None], X, np.nan).reshape(3, 3, -1)
    y = jax.jit(lambda block, x: block(x, valid=valid.reshape(3, 3)))(block, padded)
    assert y.shape == padded.shape
    assert relative_error(y.reshape(9, -1), valid[:, None] * tiny.expected_output(tensors, X)) < 1e-5


@pytest.mark.versions
@pytest.mark.parametrize("form", tiny.FORMS)
def test_a_layer_read_in_pieces_is_the_same(tmp_path, monkeypatch, form):
    linear, settings = tiny.FORMS[form]
    config = tiny.CONFIG | {"num_experts": 5, "quantization_config": settings}
    whole = tpu_moe.load_moe_block(tiny.save(tmp_path, tiny.layer(linear=linear, experts=5), config), 0)
    monkeypatch.setattr(reader, "SMALL_STACK", 0)
    monkeypatch.setattr(reader, "PIECES", 3)  # the last is shorter
    monkeypatch.setattr(reader, "BATCH_BYTES", 0)
    monkeypatch.setattr(staging, "is_on_cpu", lambda: False)  # the steps that an accelerator takes
    jax.tree.map(np.testing.assert_array_equal, tpu_moe.load_moe_block(tmp_path, 0), whole)


@pytest.mark.parametrize(
    "platform", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("gpu", "tpu")]
)
@pytest.mark.parametrize("form", ["act-order", "mxfp4"])
def test_an_accelerator_gets_the_same_4_bit_values(tmp_path, form, platform):
    linear, settings = tiny.FORMS[form]
    tiny.save(tmp_path, tiny.layer(linear=linear), tiny.CONFIG | {"quantization_config": settings})
    loaded = []
    for device in jax.devices(platform)[0], jax.devices("cpu")[0]:
        with jax.default_device(device):
            loaded.append(jax.device_get(tpu_moe.load_moe_block(tmp_path, 0).experts.unpack()))
    jax.tree.map(np.testing.assert_array_equal, *loaded)


@pytest.mark.parametrize("backend", ["tpu", "hopper"] if HAS_HOPPER_KERNELS else ["tpu"])
def test_pieces_are_packed_for_the_device(tmp_path, monkeypatch, backend):
    tensors = tiny.layer(linear=tiny.mxfp4)
    plain = tpu_moe.load_moe_block(
        tiny.save(tmp_path, tensors, tiny.CONFIG | {"quantization_config": tiny.MXFP4}), 0
    )
    monkeypatch.setattr(reader, "SMALL_STACK", 0)
    with tpu_moe.simulate("v7x") if backend == "tpu" else hopper.interpret():
        packed, expected = tpu_moe.load_moe_block(tmp_path, 0).experts, plain.experts.pack(backend)
    assert packed.parts["down"].layout.name == backend
    jax.tree.map(np.testing.assert_array_equal, packed, expected)


def test_stacked_blocks_run_in_a_scan(tmp_path):
    tensors = tiny.layer(0, shared=48) | tiny.layer(1, shared=48)
    tiny.save(tmp_path, tensors, tiny.with_shared(48))
    stack = jax.tree.map(lambda *a: jnp.stack(a), *(tpu_moe.load_moe_block(tmp_path, i) for i in (0, 1)))
    _, outputs = jax.lax.scan(lambda _, i: (None, stack.layer(i)(X)), None, jnp.arange(2))
    for number, y in enumerate(outputs):
        assert relative_error(y, tiny.expected_output(tensors, X, number)) < 1e-5
    with pytest.raises(ValueError, match=r"stack of 2 layers; pick one with block\.layer"):
        stack(X)


def test_weights_keep_their_dtype_until_converted(tmp_path):
    tensors = {name: a.astype(jnp.bfloat16) for name, a in tiny.layer().items()}
    block = tpu_moe.load_moe_block(tiny.save(tmp_path, tensors), 0)
    assert block.dtype == jnp.bfloat16
    with pytest.raises(TypeError, match=r"pass dtype=jnp\.float32 to load_moe_block"):
        block(X)
    with pytest.raises(ValueError, match=r"x has shape \(9, 8\)"):
        block(X[:, :8])
    expected = tiny.expected_output({name: a.astype(np.float32) for name, a in tensors.items()}, X)
    assert relative_error(tpu_moe.load_moe_block(tmp_path, 0, dtype=jnp.float32)(X), expected) < 1e-5


def test_activations_are_quantised_only_on_request(tmp_path):
    tiny.save(tmp_path, tiny.layer(linear=tiny.fp8_blocks), tiny.CONFIG | {"quantization_config": tiny.FP8})
    outputs = []
    for dtype, tolerance in (None, 1e-5), (jnp.float8_e4m3fn, 2e-2):
        block = tpu_moe.load_moe_block(tmp_path, 0, activation_dtype=dtype)
        expected = tpu_moe.reference.fused_moe_gmm(X, block.experts, block.route(X), activation_dtype=dtype)
        outputs.append(block(X))
        assert relative_error(outputs[-1], expected) < tolerance
    assert relative_error(*outputs) > 1e-2


def test_a_float_shared_expert_stays_beside_quantised_ones(tmp_path):
    tensors = tiny.layer(linear=tiny.gptq, shared=tiny.I, shared_linear=tiny.floats)
    config = tiny.with_shared(tiny.I) | {"quantization_config": tiny.GPTQ}
    with tpu_moe.simulate("v7x"):
        block = tpu_moe.load_moe_block(tiny.save(tmp_path, tensors, config), 0)
    assert block.experts.up.values.dtype == jnp.int4
    np.testing.assert_array_equal(
        block.shared.up[0].T, tensors["model.layers.0.mlp.shared_expert.up_proj.weight"]
    )


def test_a_gptq_zero_point_of_zero_leaves_its_neighbour_alone(tmp_path):
    def linear(rng, outputs, inputs):
        parts = tiny.gptq(rng, outputs, inputs)
        parts["qzeros"][:] = 0x79305081 - 0x11111111
        return parts

    config = tiny.CONFIG | {"quantization_config": tiny.GPTQ | {"sym": False}}
    block = tpu_moe.load_moe_block(tiny.save(tmp_path, tiny.layer(linear=linear), config), 0)
    assert np.asarray(block.experts.up.zero_point)[0, 0, :8].astype(int).tolist() == [1, 8, 0, 5, 0, 3, 9, 7]


PRETTY = json.dumps(tiny.CONFIG, indent=2)
CONFIG_FILES = {
    "crlf": PRETTY.replace("\n", "\r\n").encode(),
    "byte-order mark": PRETTY.encode("utf-8-sig"),
    "utf-16": PRETTY.encode("utf-16"),
    "extra keys": json.dumps(tiny.CONFIG | {"n_group": 3, "note": "é", "quantization_config": None}).encode(),
    "nested": json.dumps({"model_type": "vl", "hidden_size": 8, "text_config": tiny.CONFIG}).encode(),
    "nested nulls": json.dumps(tiny.CONFIG | {"text_config": {"norm_topk_prob": None}}).encode(),
}


@pytest.mark.parametrize("variant", CONFIG_FILES)
def test_config_variants_load_the_same(tmp_path, variant):
    tensors = tiny.layer()
    (tiny.save(tmp_path, tensors) / "config.json").write_bytes(CONFIG_FILES[variant])
    assert relative_error(tpu_moe.load_moe_block(tmp_path, 0)(X), tiny.expected_output(tensors, X)) < 1e-5


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model.", ""])
def test_only_the_text_model_is_read(tmp_path, prefix):
    tensors = tiny.layer(1)
    stored = {name.replace("model.", prefix, 1): array for name, array in tensors.items()}
    for other in "mtp.", "vision_model.model.":
        stored |= {name.replace("model.", other, 1): -array for name, array in tensors.items()}
    block = tpu_moe.load_moe_block(tiny.save(tmp_path, stored | tiny.layer(11)), 1)
    assert relative_error(block(X), tiny.expected_output(tensors, X, 1)) < 1e-5


def test_only_a_long_load_shows_progress(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(reader, "tqdm", tqdm.tqdm)  # which the environment cannot switch off
    tiny.save(tmp_path, tiny.layer())
    monkeypatch.setattr(reader, "PROGRESS_DELAY_SECONDS", 3600)
    tpu_moe.load_moe_block(tmp_path, 0)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(reader, "PROGRESS_DELAY_SECONDS", 0)
    tpu_moe.load_moe_block(tmp_path, 0)
    assert "Layer 0: 100%" in capsys.readouterr().err


def test_the_package_imports_without_the_extra():
    program = """
import sys
sys.path[:0] = sys.argv[1:]
sys.modules.update(safetensors=None, huggingface_hub=None)
import tpu_moe
tpu_moe.load_moe_block(".", 0)
"""
    result = subprocess.run([sys.executable, "-c", program, *sys.path], capture_output=True, text=True)
    assert result.stderr.endswith("needs huggingface_hub; install the extra tpu-moe[checkpoints]\n")
