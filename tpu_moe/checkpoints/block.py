"""`MoeBlock`: a router with its experts."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from tpu_moe import checks
from tpu_moe.layer import AnyExperts, Shared, fused_moe_gmm
from tpu_moe.parallel import Parallel
from tpu_moe.pytree import exportable
from tpu_moe.routing import Routing, route
from tpu_moe.weights.stored import pick_layer
from tpu_moe_kernels.interface.operands import RouterOptions, static


@exportable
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
    experts: AnyExperts
    shared: AnyExperts | None
    shared_gate: Array | None
    options: RouterOptions = static()
    on_input: bool = static()
    shared_is_appended: bool = static()
    parallel: Parallel | None = static()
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
                f"cast x, or pass dtype=jnp.{x.dtype} to load_moe_block"
            )
        return fused_moe_gmm(
            x,
            self.experts,
            routing,
            shared=shared,
            parallel=self.parallel,
            activation_dtype=self.activation_dtype,
            backend=backend,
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
            logits,
            **options,
            bias=self.choice_bias,
            valid=valid,
            on_input=self.on_input,
            parallel=self.parallel,
            backend=backend,
        )

    def layer(self, index: ArrayLike) -> "MoeBlock":
        """One of the blocks in `jax.tree.map(lambda *a: jnp.stack(a), *blocks)`; see `Experts.layer`."""
        experts = self.experts.layer(index)
        shared = None if self.shared is None else self.shared.layer(index)
        small = {
            name: getattr(self, name) for name in ("router", "router_bias", "choice_bias", "shared_gate")
        }
        picked = pick_layer(small, checks.index("index", index).clip(-len(self.router)))
        return dataclasses.replace(self, **picked, experts=experts, shared=shared)


def _project(x: Array, weight: Array) -> Array:
    # By default, accelerators would round float32 operands, and so change the choice of experts.
    precision = lax.Precision.DEFAULT if x.dtype == weight.dtype == jnp.bfloat16 else lax.Precision.HIGHEST
    return jnp.matmul(x, weight, precision=precision, preferred_element_type=jnp.float32)
