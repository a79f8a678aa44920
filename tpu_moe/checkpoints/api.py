"""`load_moe_block`. It imports the loader only when called, as that needs the extra `checkpoints`."""

import os

import jax
from jax.typing import DTypeLike

from tpu_moe import checks, mesh
from tpu_moe.checkpoints.block import MoeBlock
from tpu_moe.mesh import Parallel
from tpu_moe_kernels.interface.rows import FP8


def load_moe_block(
    folder_or_repo_id: str | os.PathLike[str],
    layer: int,
    *,
    parallel: Parallel | None = None,
    activation_dtype: DTypeLike | None = None,
    dtype: DTypeLike | None = None,
    revision: str | None = None,
) -> MoeBlock:
    """The MoE block of one layer of a model, with its weights as they are stored, packed for this device.

    Args:
        folder_or_repo_id: A folder with config.json and safetensors files, or a model's id on the
            Hugging Face Hub. Only the files that hold the layer are downloaded.
        layer: Counted from 0, as in the tensors' names. Draft layers follow the last.
        parallel: Places the block on a mesh. Each process reads only its own shards.
        activation_dtype: As in `fused_moe_gmm`. The checkpoint never turns it on.
        dtype: Converts the experts' float weights, which x must match. Quantised weights serve any x.
        revision: A branch, tag or commit on the Hub.
    """
    try:
        from tpu_moe.checkpoints import loader
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"load_moe_block needs {error.name}; install the extra tpu-moe[checkpoints]"
        ) from error

    layer = checks.count("layer", layer, at_least=0)
    if parallel is not None:
        parallel = mesh.checked(parallel)
    if activation_dtype is not None:
        activation_dtype = checks.dtype_in("activation_dtype", activation_dtype, [FP8])
    if dtype is not None:
        dtype = checks.dtype_in("dtype", dtype, checks.FLOAT_DTYPES)
    with jax.set_mesh(None):  # under a mesh, every device would get every array
        return loader.load(folder_or_repo_id, revision, layer, parallel, activation_dtype, dtype)
