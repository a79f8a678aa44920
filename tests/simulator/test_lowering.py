"""`simulate` refuses what lowering to Mosaic refuses, and lowers each kernel once."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_moe_kernels.simulator import lower_for_chip, lowering, simulate

pytestmark = pytest.mark.versions


def load_a_scalar_from_vmem(x, out, vmem):
    vmem[...] = jnp.full(16, vmem[3])


def load_from_hbm(x, out, vmem):
    vmem[...] = x[...]


def gather_from_hbm_to_hbm(x, out, vmem):
    pltpu.sync_copy(x.at[jnp.arange(16)], out)


def assert_refused_alike(call, x):
    with pytest.raises((NotImplementedError, ValueError)) as lowered:
        lower_for_chip(call, x, chip="v7x")
    for _ in range(2):  # a refusal is not cached as a pass
        with pytest.raises(lowered.type) as simulated, simulate("v7x"):
            jax.jit(call)(x)
        assert str(simulated.value).splitlines()[0] == str(lowered.value).splitlines()[0]


@pytest.mark.parametrize("body", [load_a_scalar_from_vmem, load_from_hbm, gather_from_hbm_to_hbm])
def test_a_sparse_core_kernel_is_refused_as_lowering_refuses_it(kernel, body):
    assert_refused_alike(kernel(body, scratch=[pltpu.VMEM((16,), jnp.int32)]), jnp.arange(16))


def copy_in_blocks(rows, **options):
    def copy(x, out):
        out[...] = x[...]

    blocks, shape = pl.BlockSpec((rows, 128), lambda i: (i, 0)), jax.ShapeDtypeStruct((24, 128), jnp.float32)
    return pl.pallas_call(copy, shape, grid=(24 // rows,), in_specs=[blocks], out_specs=blocks, **options)


def test_a_tensor_core_kernel_is_refused_unless_it_asks_to_be_interpreted():
    x = jnp.ones((24, 128))
    assert_refused_alike(copy_in_blocks(3), x)  # a block's rows are whole tiles of 8
    with simulate("v7x"):
        assert (copy_in_blocks(3, interpret=True)(x) == x).all()


def test_programs_that_share_a_kernel_lower_it_once_for_each_chip(kernel, monkeypatch):
    chips, lower = [], lowering.lower_for_tpu_and_discard

    def record(*arguments):
        chips.append(pltpu.get_tpu_info().generation)
        lower(*arguments)

    monkeypatch.setattr(lowering, "lower_for_tpu_and_discard", record)
    copy = jax.jit(kernel(lambda x, out: pltpu.sync_copy(x, out)))
    for chip, addend in [("v7x", 1), ("v7x", 2), ("v6e", 1)]:
        with simulate(chip):
            jax.jit(lambda x, addend=addend: copy(x) + addend)(jnp.arange(16))
    assert chips == [7, 6]
