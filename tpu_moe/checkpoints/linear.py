"""The tensors that make up one linear map in a checkpoint: its weight, scales, zero points and bias."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tpu_moe.checkpoints.files import Checkpoint, Tensor, read_stacked

FLOATS = ("BF16", "F16", "F32")

Role = Literal["routed", "shared", "other"]  # the others are the router, gates and latent projections


@dataclass(frozen=True, kw_only=True)
class Linear:
    """A map from `inputs` to `outputs` columns, alone or as one expert of a stack."""

    checkpoint: Checkpoint
    block: tuple[str, ...]  # what the names of the block's tensors start with
    name: str
    find_aliases: Callable[[], tuple[str, ...]] = tuple
    role: Role
    parts: dict[str, str]  # the tensors' full names, by their last part, such as "weight_scale"
    inputs: int
    outputs: int
    has_bias: bool
    stack: tuple[int, int] | None = None  # (this expert, the number of experts)
    is_transposed: bool = False  # each of an expert's tensors has its axes in reverse order
    columns: slice | None = None  # the gate's or the up's outputs, where one tensor holds both

    @property
    def aliases(self) -> tuple[str, ...]:
        """Its other names in transformers, which a quantisation config may use."""
        return self.find_aliases()

    @property
    def may_be_floats(self) -> bool:
        """From the tensors' names alone, which need no download."""
        return "weight" in self.parts and not self.parts.keys() & {
            "weight_scale",
            "weight_scale_inv",
            "scale",
        }

    @property
    def all_experts(self) -> str:
        """The one module that holds the routed experts in transformers."""
        return self.block[0].removesuffix("experts.") + "experts"

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        """By part. Their shards are downloaded and checked here."""
        return {part: self.checkpoint.tensor(name, self.block) for part, name in self.parts.items()}


class Parts:
    """Hands out each tensor of some `Linear`s once, so that none can be passed over in silence.

    They are one projection of consecutive experts, whose tensors agree in dtype and shape.
    """

    def __init__(self, linears: Sequence[Linear]) -> None:
        self._linears = linears
        self.linear = linear = linears[0]
        self.inputs, self.outputs = linear.inputs, linear.outputs
        self.left = dict(linear.parts)

    def __contains__(self, part: str) -> bool:
        return part in self.left

    def dtype(self, part: str) -> str | None:
        return self.linear.tensors[part].dtype if part in self else None

    def shape(self, part: str) -> tuple[int, ...] | None:
        """Of one expert's tensor, with its axes in the format's order."""
        if part not in self:
            return None
        shape = self.linear.tensors[part].shape[self.linear.stack is not None :]
        return shape[::-1] if self.linear.is_transposed else shape

    def first_failing(self, is_sound: np.ndarray) -> Linear | None:
        """From a check of an array that `take` gave."""
        sound = is_sound.reshape(len(self._linears), -1).all(axis=1)
        return None if sound.all() else self._linears[int(sound.argmin())]

    def missing(self, part: str) -> ValueError:
        linear = self.linear
        return ValueError(
            f"{linear.checkpoint.source} lacks the {part} of {linear.name}, where it has "
            f"{', '.join(linear.parts) or 'no tensors'}; check that config.json belongs to these weights"
        )

    def take(self, part: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> np.ndarray:
        """The tensors, which must have one of these dtypes and shapes, as `[experts, *shapes[0]]`."""
        linear = self.linear
        if part not in self:
            raise self.missing(part)
        name = self.left.pop(part)
        tensor = linear.tensors[part]
        if tensor.dtype not in dtypes:
            raise ValueError(
                f"{name} has dtype {tensor.dtype}, but config.json calls for {' or '.join(dtypes)}; "
                "check its quantization_config"
            )
        step = -1 if linear.is_transposed else 1
        leading = () if linear.stack is None else linear.stack[1:]
        allowed = [(*leading, *shape[::step]) for shape in shapes]
        if leading and () in shapes and tensor.shape in ((), (1,)):  # one value for the whole stack
            return np.broadcast_to(tensor.view().reshape(()), (len(self._linears), *shapes[0]))
        if tensor.shape not in allowed:
            raise ValueError(
                f"{name} has shape {tensor.shape}, but config.json calls for {allowed[0]}; "
                "check that it belongs to these weights"
            )
        if linear.stack is None:
            array = read_stacked([each.tensors[part] for each in self._linears])
        else:
            array = tensor.view()[linear.stack[0] :][: len(self._linears)]
        return array.reshape(-1, *shapes[0][::step]).transpose(0, *range(1, len(shapes[0]) + 1)[::step])
