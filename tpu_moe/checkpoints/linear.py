"""The tensors that make up one linear map in a checkpoint: its weight, scales, zero points and bias."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tpu_moe.checkpoints.files import Checkpoint, Tensor

FLOATS = ("BF16", "F16", "F32")

Role = Literal["router", "routed", "shared"]  # a shared expert's gate counts as a router


@dataclass(frozen=True, kw_only=True)
class Linear:
    """A map from `inputs` to `outputs` columns, alone or as one expert of a stack."""

    checkpoint: Checkpoint
    block: str  # what the names of the block's tensors start with
    name: str
    aliases: tuple[str, ...]  # its other names in transformers, which a quantisation config may use
    role: Role
    parts: dict[str, str]  # the tensors' full names, by their last part, such as "weight_scale"
    inputs: int
    outputs: int
    has_bias: bool
    stack: tuple[int, int] | None = None  # (this expert, the number of experts)
    input_first: bool = False  # a float weight is [inputs, outputs]
    columns: slice | None = None  # the gate's or the up's outputs, where one tensor holds both

    def tensor(self, part: str) -> Tensor:
        return self.checkpoint.tensor(self.parts[part], self.block)


class Parts:
    """Hands out each tensor of a `Linear` once, so that none can be passed over in silence."""

    def __init__(self, linear: Linear) -> None:
        self.linear = linear
        self.inputs, self.outputs = linear.inputs, linear.outputs
        self.left = dict(linear.parts)

    def __contains__(self, part: str) -> bool:
        return part in self.left

    def dtype(self, part: str) -> str | None:
        return self.linear.tensor(part).dtype if part in self else None

    def missing(self, part: str) -> ValueError:
        linear = self.linear
        return ValueError(
            f"{linear.checkpoint.source} lacks the {part} of {linear.name}, where it has "
            f"{', '.join(linear.parts) or 'no tensors'}; check that config.json belongs to these weights"
        )

    def take(self, part: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> np.ndarray:
        """The tensor, which must have one of these dtypes and shapes. It is reshaped to the first."""
        linear = self.linear
        if part not in self:
            raise self.missing(part)
        name = self.left.pop(part)
        tensor = linear.tensor(part)
        if tensor.dtype not in dtypes:
            raise ValueError(
                f"{name} has dtype {tensor.dtype}, but config.json calls for {' or '.join(dtypes)}; "
                "check its quantization_config"
            )
        leading = () if linear.stack is None else linear.stack[1:]
        if tensor.shape not in [(*leading, *shape) for shape in shapes]:
            raise ValueError(
                f"{name} has shape {tensor.shape}, but config.json calls for {(*leading, *shapes[0])}; "
                "check that it belongs to these weights"
            )
        array = tensor.view()
        return (array if linear.stack is None else array[linear.stack[0], ...]).reshape(shapes[0])
