import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.inputs import normal
from tpu_moe import Quantized
from tpu_moe.weights import stored
from tpu_moe.weights.formats import quantize
from tpu_moe_kernels.gpu.hopper import HopperBackend
from tpu_moe_kernels.gpu.hopper.layout import EXTREME_FLAGS


def matrix_in(format, block, zero_point, depth, columns):
    floats = normal(np.random.default_rng(0), (2, depth, columns), "bfloat16")
    return quantize(floats, format, block, zero_point=zero_point)


def pack(matrix, *parts):
    return stored.pack(HopperBackend(), matrix, parts or [range(matrix.shape[-1])])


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
    matrix, columns = matrix_in(format, block, zero_point, 200, 240), range(first_column, first_column + 150)
    packed, _ = pack(matrix, columns, columns)
    assert packed.layout.scales == kind
    assert pack(packed)[0] is packed
    np.testing.assert_array_equal(
        stored.unpack(packed).dequantize(), np.asarray(matrix.dequantize())[..., columns]
    )


@pytest.mark.parametrize("format", ["fp8", "int4", "mxfp4", "nvfp4"])
def test_packed_weights_keep_their_own_width(format):
    matrix = jax.eval_shape(lambda: matrix_in(format, None, False, 256, 256))
    assert stored.nbytes(jax.eval_shape(pack, matrix)) <= 1.001 * stored.nbytes(matrix)


def test_aligned_floats_are_read_in_place():
    matrix = jnp.zeros((2, 72, 256), jnp.bfloat16)
    assert pack(matrix, range(128), range(128, 256))[0] is matrix


def test_only_matrices_that_need_it_take_the_slow_exact_product():
    scales = {
        1e-3: (),
        2.0**-126: (),
        1e-6: ("float16",),
        1e4: tuple(EXTREME_FLAGS),
        1e-30: tuple(EXTREME_FLAGS),
    }
    codes, scale = np.full((len(scales), 64, 8), 7, jnp.int4), np.full((len(scales), 2, 8), 1e-3, np.float32)
    codes[1, :32], scale[:, 0] = 0, np.float32(list(scales))[:, None]  # a block of zeros has the least scale
    [packed] = pack(Quantized(codes, scale))
    assert packed.extreme_scales.tolist() == [sum(map(EXTREME_FLAGS.get, names)) for names in scales.values()]
