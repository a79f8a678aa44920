"""`load_moe_block(parallel=)` gives the block of one device, and reads a shard at a time."""

import itertools

import jax
import numpy as np
import pytest

import tpu_moe
from tests.checkpoints import tiny
from tpu_moe.parallel import placement
from tpu_moe.reference import relative_error


def on_mesh(expert_shards, tensor_shards):
    devices = np.array(jax.devices("cpu")[: expert_shards * tensor_shards]).reshape(expert_shards, -1)
    mesh = jax.sharding.Mesh(devices, ("ep", "tp"))
    return tpu_moe.Parallel(mesh, expert_axis="ep", tensor_axis="tp" if tensor_shards > 1 else None)


@pytest.mark.parametrize("form", tiny.FORMS)
@pytest.mark.slow
def test_sizes_that_the_mesh_does_not_divide(tmp_path, form):
    linear, settings = tiny.FORMS[form]
    sizes = {"moe_intermediate_size": 48, "num_experts": 5, "quantization_config": settings}
    tiny.save(
        tmp_path, tiny.layer(0, linear, intermediate=48, experts=5, shared=48), tiny.with_shared(48) | sizes
    )
    block, x = tpu_moe.load_moe_block(tmp_path, 0, parallel=on_mesh(2, 2)), tiny.tokens()
    assert all(len(array.devices()) == 4 for array in jax.tree.leaves(block))
    run = jax.jit(lambda block: block(x))
    assert relative_error(run(block), run(tpu_moe.load_moe_block(tmp_path, 0))) < 1e-5


@pytest.mark.parametrize("tensor_shards", [1, 2])
def test_each_projection_in_groups_of_its_own(tmp_path, tensor_shards):
    sizes, unpacked = {"gate": 16, "up": 48, "down": 40}, []
    groups = itertools.cycle(sizes.values())

    def linear(rng, outputs, inputs):
        parts, floats = tiny.packed_int4(rng, outputs, inputs, next(groups))
        unpacked.append({"weight": floats})
        return parts

    settings = tiny.compressed(*(tiny.int4_group(size, f"re:.*{name}_proj") for name, size in sizes.items()))
    config = tiny.CONFIG | {"moe_intermediate_size": 96, "quantization_config": settings}
    tiny.save(tmp_path, tiny.layer(0, linear, intermediate=96), config)
    block, x = tpu_moe.load_moe_block(tmp_path, 0, parallel=on_mesh(2, tensor_shards)), tiny.tokens()
    expected = tiny.expected_output(tiny.layer(0, lambda *_: unpacked.pop(0), intermediate=96), x)
    assert relative_error(jax.jit(lambda block: block(x))(block), expected) < 1e-5


def test_a_host_opens_only_the_files_of_its_own_experts(tmp_path, monkeypatch):
    tensors = tiny.layer()
    tiny.save(tmp_path, tensors, shard_of=lambda name: "a" if name.split(".")[5] in ("0", "1") else "b")
    (tmp_path / "a.safetensors").unlink()
    # This process plays the host of the second shard, and the shards are never joined.
    parallel = on_mesh(2, 1)
    monkeypatch.setattr(placement, "_own_shards", lambda _: {(1, 0): [parallel.mesh.devices[1, 0]]})
    monkeypatch.setattr(placement, "_join", lambda shards, _: shards[0])
    shard = tpu_moe.load_moe_block(tmp_path, 0, parallel=parallel).experts.shards
    expected = [tensors[f"model.layers.0.mlp.experts.{e}.up_proj.weight"].T for e in (2, 3)]
    np.testing.assert_array_equal(shard.up, expected)
