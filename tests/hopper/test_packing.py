import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.inputs import normal
from tpu_moe.quantization import quantize
from tpu_moe_kernels.hopper import packing
from tpu_moe_kernels.operands import Weight
from tpu_moe_kernels.xla import decode


def plain_weight(format, block, zero_point, depth, columns, **view):
    floats = normal(np.random.default_rng(0), (2, depth, columns), "bfloat16")
    fields = vars(quantize(floats, format, block, zero_point=zero_point)).copy()
    del fields["group_index"]
    return Weight(**fields, **{"depth": depth, "width": columns} | view)


def matrices(weight):
    decoded = decode(weight.values, weight.scale, weight.zero_point, weight.global_scale, weight.block_shape)
    return decoded[:, :, weight.first_column : weight.first_column + weight.width]


@pytest.mark.parametrize(
    ("format", "block", "zero_point", "first_column", "kind"),
    [
        pytest.param("fp8", (128, 128), False, 64, "slab", marks=pytest.mark.versions),
        ("fp8", (128, 128), False, 40, "group"),
        ("int8", (None, 1), True, 0, "channel"),
        pytest.param("int4", (48, 1), False, 0, "group", marks=pytest.mark.versions),
        ("int4", (64, 1), True, 40, "group"),
        ("mxfp4", None, False, 0, "group"),
        ("nvfp4", None, False, 40, "group"),
    ],
)
def test_unpacking_gives_back_the_same_matrices(format, block, zero_point, first_column, kind):
    weight = plain_weight(format, block, zero_point, 200, 240, first_column=first_column, width=150)
    packed = packing.pack(weight)
    assert packing.scale_kind(packed) == kind
    assert packing.pack(packed) is packed
    np.testing.assert_array_equal(matrices(packing.unpack(packed)), matrices(weight))


@pytest.mark.parametrize("format", ["fp8", "int4", "mxfp4", "nvfp4"])
def test_packed_weights_keep_their_own_width(format):
    def bits(weight):
        return sum(a.size * jax.dtypes.itemsize_bits(a.dtype) for a in jax.tree.leaves(weight))

    weight = jax.eval_shape(lambda: plain_weight(format, None, False, 256, 256))
    assert bits(jax.eval_shape(packing.pack, weight)) <= 1.001 * bits(weight)


def test_aligned_floats_are_read_in_place():
    weight = Weight(values=jnp.zeros((2, 72, 256), jnp.bfloat16), depth=72, width=128, first_column=128)
    assert packing.pack(weight) is weight
