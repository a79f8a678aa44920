import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

from tpu_moe_kernels.simulator import simulate


@pytest.fixture
def kernel():
    """Makes a function that calls `body(*operands, out, *scratch)` as the kernel "probe"."""

    def make(body, shape=(16,), dtype=jnp.int32, scratch=(), cores=1, subcores=1, tiled=True, **options):
        def call(*operands):
            mesh = plsc.VectorSubcoreMesh(
                core_axis_name="core", subcore_axis_name="subcore", num_cores=cores, num_subcores=subcores
            )
            varying = jax.typeof(operands[0]).manual_axis_type if operands else None
            return pl.kernel(
                body,
                out_type=jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=varying),
                mesh=mesh,
                scratch_types=scratch,
                compiler_params=pltpu.CompilerParams(use_tc_tiling_on_sc=tiled, **options),
                name="probe",
            )(*operands)

        return call

    return make


@pytest.fixture
def in_vmem(kernel):
    """Simulates `compute(*input_refs, out_ref)` with every array copied to and from VMEM."""

    def run(compute, inputs, like, **options):
        def body(*refs):
            hbm, vmem = refs[: len(inputs) + 1], refs[len(inputs) + 1 :]
            pltpu.sync_copy(hbm[:-1], vmem[:-1])
            compute(*vmem)
            pltpu.sync_copy(vmem[-1], hbm[-1])

        scratch = [pltpu.VMEM(array.shape, array.dtype) for array in (*inputs, like)]
        with simulate("v7x") as simulation:
            result = kernel(body, like.shape, like.dtype, scratch, **options)(*inputs)
        return np.asarray(result), simulation.kernels[0]

    return run
