"""`MoeBlock`: a router with its experts, and `load_moe_block`, which reads one from a checkpoint."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from tpu_moe import checks
from tpu_moe.checkpoints.families import family_of
from tpu_moe.experts import Experts
from tpu_moe.layer import Shared, fused_moe_gmm
from tpu_moe.projection import pick_layer
from tpu_moe.routing import Routing, route
from tpu_moe.shapes import LayerShape
from tpu_moe_kernels.operands import RouterOptions, static
from tpu_moe_kernels.xla import FP8


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class MoeBlock:
    """A model's MoE block. A pytree; call it on hidden states.

    Attributes:
        router: `[H, E]`, and `router_bias` `[E]`, which give the logits.
        choice_bias: `[E]`; the `bias` of `tpu_moe.route`.
        experts: The E routed experts. If `shared_is_appended`, the shared expert follows them as expert E.
        shared: A shared expert that is not among `experts`.
        shared_gate: `[H, 1]`. The shared expert's output is weighted by `sigmoid(x @ shared_gate)`.
    """

    router: Array
    router_bias: Array | None
    choice_bias: Array | None
    experts: Experts
    shared: Experts | None
    shared_gate: Array | None
    options: RouterOptions = static()
    on_input: bool = static()
    shared_is_appended: bool = static()
    activation_dtype: Any = static()

    def __call__(self, x: ArrayLike, *, valid: ArrayLike | None = None, backend: str | None = None) -> Array:
        """The block's output for `x[..., H]`. Tokens where `valid` is False give zeros."""
        x = checks.floats("x", x)
        routing = self.route(x, valid=valid, backend=backend)
        gate = None if self.shared_gate is None else lax.logistic(_project(x, self.shared_gate))
        shared: Shared | None = self.shared
        if self.shared_is_appended:
            routing = routing.with_shared(self.router.shape[-1], gate)
        elif self.shared is not None and gate is not None:
            shared = self.shared, gate
        if (dtype := self.dtype) not in (None, x.dtype):
            raise TypeError(
                f"x is {x.dtype}, but the block's weights are {dtype}; "
                f"cast x, or convert the weights once with block.astype(jnp.{x.dtype})"
            )
        return fused_moe_gmm(
            x, self.experts, routing, shared=shared, activation_dtype=self.activation_dtype, backend=backend
        )

    @property
    def dtype(self) -> Any:
        """The dtype that x must have. None if every expert is quantised."""
        dtypes = (experts.dtype for experts in (self.experts, self.shared) if experts is not None)
        return next((dtype for dtype in dtypes if dtype is not None), None)

    def route(self, x: ArrayLike, *, valid: ArrayLike | None = None, backend: str | None = None) -> Routing:
        """Each token's routed experts and their weights."""
        if self.router.ndim != 2:
            raise ValueError(
                f"the block is a stack of {len(self.router)} layers; pick one with block.layer(i)"
            )
        x = checks.floats("x", x)
        checks.shape("x", x, (*x.shape[:-1], len(self.router)), meaning="[T, H] with the model's H")
        logits = _project(x, self.router)
        if self.router_bias is not None:
            logits += self.router_bias
        options = vars(self.options)
        return route(
            logits, **options, bias=self.choice_bias, valid=valid, on_input=self.on_input, backend=backend
        )

    def astype(self, dtype: DTypeLike) -> "MoeBlock":
        """With the experts' float weights in `dtype`, packed. The router stays as it is."""
        shared = None if self.shared is None else self.shared.astype(dtype).pack()
        return dataclasses.replace(self, experts=self.experts.astype(dtype).pack(), shared=shared)

    def layer(self, index: ArrayLike) -> "MoeBlock":
        """One of the blocks in `jax.tree.map(lambda *a: jnp.stack(a), *blocks)`; see `Experts.layer`."""
        experts = self.experts.layer(index)
        small = pick_layer(dataclasses.replace(self, experts=None, shared=None), experts.layer_index)  # type: ignore[arg-type]
        shared = None if self.shared is None else self.shared.layer(index)
        return dataclasses.replace(small, experts=experts, shared=shared)


def _project(x: Array, weight: Array) -> Array:
    # By default, accelerators would round float32 operands, and so change the choice of experts.
    precision = lax.Precision.DEFAULT if x.dtype == weight.dtype == jnp.bfloat16 else lax.Precision.HIGHEST
    return jnp.matmul(x, weight, precision=precision, preferred_element_type=jnp.float32)


def load_moe_block(
    folder_or_repo_id: str | os.PathLike[str],
    layer: int,
    *,
    activation_dtype: DTypeLike | None = None,
    revision: str | None = None,
) -> MoeBlock:
    """The MoE block of one layer of a model, with its weights as they are stored, packed for this device.

    Args:
        folder_or_repo_id: A folder with config.json and safetensors files, or a model's id on the
            Hugging Face Hub. Only the files that hold the layer are downloaded.
        layer: Counted from 0, as in the tensors' names.
        activation_dtype: As in `fused_moe_gmm`. What the checkpoint declares of activations is ignored.
        revision: A branch, tag or commit on the Hub.
    """
    try:
        from tpu_moe.checkpoints.files import Checkpoint
        from tpu_moe.checkpoints.formats import decoder_of
        from tpu_moe.checkpoints.layout import find_layout
        from tpu_moe.checkpoints.reader import Reader
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"load_moe_block needs {error.name}; install the extra tpu-moe[checkpoints]"
        ) from error

    layer = checks.count("layer", layer, at_least=0)
    if activation_dtype is not None:
        activation_dtype = checks.dtype_in("activation_dtype", activation_dtype, [FP8])
    checkpoint = Checkpoint(folder_or_repo_id, revision)
    config = checkpoint.config
    family, shape = family_of(config), LayerShape.from_config(config)
    options = family.router_options(config, shape.top_k)
    reader = Reader(decoder_of(checkpoint), family.activation(config), f"Layer {layer}")
    layout = find_layout(checkpoint, family, shape, layer)

    router, router_bias = reader.floats(layout.router)
    # As one more expert, a shared one saves two matmul launches and a pass over the output.
    experts, shared = layout.experts, layout.shared
    if shared is not None and reader.are_alike(experts[0], shared):
        experts, shared = [*experts, shared], None
    return MoeBlock(
        router=router,
        router_bias=router_bias,
        choice_bias=None if layout.choice_bias is None else reader.bias(layout.choice_bias),
        experts=reader.experts(experts).pack(),
        shared=None if shared is None else reader.experts([shared]).pack(),
        shared_gate=None if layout.shared_gate is None else reader.floats(layout.shared_gate)[0],
        options=options,
        on_input=family.on_input,
        shared_is_appended=shared is not layout.shared,
        activation_dtype=activation_dtype,
    )
