"""`MoeBlock`: a router with its experts."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from tpu_moe import checks, mesh
from tpu_moe.layer import AnyExperts, Shared, fused_moe_gmm
from tpu_moe.parallel import Parallel
from tpu_moe.parallel.placement import for_shared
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
        expert_table: `[vocabulary, K]`, each token id's experts in DeepSeek-V4's hash-routed layers.
        to_latent, from_latent: `[H, L]` and `[L, H]`, around routed experts whose rows are L wide.
        latent_norm: `[L]`, the weight of an RMS norm before `from_latent`.
        router_norm, input_norm: `[H]`, the weights of Gemma 4's RMS norms before the router and the experts.
        expert_scale: `[E]`, Gemma 4's factor on each expert's weight.
    """

    router: Array
    router_bias: Array | None
    choice_bias: Array | None
    experts: AnyExperts
    shared: AnyExperts | None
    shared_gate: Array | None
    expert_table: Array | None = None
    to_latent: Array | None = None
    from_latent: Array | None = None
    latent_norm: Array | None = None
    router_norm: Array | None = None
    input_norm: Array | None = None
    expert_scale: Array | None = None
    norm_epsilon: float | None = static(default=None)
    options: RouterOptions = static()
    on_input: bool = static()
    shared_is_appended: bool = static()
    parallel: Parallel | None = static()
    activation_dtype: Any = static()

    def __call__(
        self,
        x: ArrayLike,
        *,
        token_ids: ArrayLike | None = None,
        valid: ArrayLike | None = None,
        backend: str | None = None,
    ) -> Array:
        """The block's output for `x[..., H]`. Tokens where `valid` is False give zeros.

        A hash-routed layer needs the model's input, `token_ids[...]`. Any other layer passes over them.
        """
        x = checks.floats("x", x)
        routing = self.route(x, token_ids=token_ids, valid=valid, backend=backend)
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
        if self.input_norm is not None:
            x = self._normalized(x, self.input_norm)
        run = functools.partial(fused_moe_gmm, activation_dtype=self.activation_dtype, backend=backend)
        if self.to_latent is None or self.from_latent is None:
            return run(x, self.experts, routing, shared=shared, parallel=self.parallel)

        latent = _project(x, self.to_latent.astype(x.dtype)).astype(x.dtype)
        latent = run(latent, self.experts, routing, parallel=self.parallel)
        if self.latent_norm is not None:
            latent = self._normalized(latent, self.latent_norm)
        y = _project(latent, self.from_latent.astype(x.dtype))
        if self.shared is not None:  # it reads whole rows, so it runs as a layer of one expert
            first = routing.ids[..., :1]
            to_shared = Routing(jnp.zeros_like(first), jnp.ones_like(first, jnp.float32), valid=routing.valid)
            parallel = None if self.parallel is None else for_shared(self.parallel)
            y += run(x, self.shared, to_shared, parallel=parallel, out_dtype=jnp.float32)
        return y.astype(x.dtype)

    @property
    def dtype(self) -> Any:
        """The dtype that x must have. None if every expert is quantised."""
        dtypes = (experts.dtype for experts in (self.experts, self.shared) if experts is not None)
        return next((dtype for dtype in dtypes if dtype is not None), None)

    def logits(self, x: ArrayLike) -> Array:
        """The router's float32 `[..., E]`."""
        if self.router.ndim != 2:
            raise ValueError(
                f"the block is a stack of {len(self.router)} layers; pick one with block.layer(i)"
            )
        x = checks.floats("x", x)
        checks.shape("x", x, (*x.shape[:-1], len(self.router)), meaning="[T, H] with the model's H")
        if self.router_norm is not None:
            x = self._normalized(x, self.router_norm.astype(jnp.float32) * len(self.router) ** -0.5)
        logits = _project(x, self.router)
        return logits if self.router_bias is None else logits + self.router_bias

    def route(
        self,
        x: ArrayLike,
        *,
        token_ids: ArrayLike | None = None,
        valid: ArrayLike | None = None,
        backend: str | None = None,
    ) -> Routing:
        """Each token's routed experts and their weights."""
        logits, ids = self.logits(x), None
        if self.expert_table is not None:
            if token_ids is None:
                raise ValueError(
                    "token_ids is None, but this layer picks its experts by them; pass the model's input ids"
                )
            token_ids = checks.as_int32(checks.integers("token_ids", token_ids))
            checks.shape("token_ids", token_ids, logits.shape[:-1], meaning="one id for each token of x")
            ids = _look_up((token_ids, self.expert_table), -1)
        routing = route(
            logits,
            **vars(self.options),
            bias=self.choice_bias,
            ids=ids,
            valid=valid,
            on_input=self.on_input,
            parallel=self.parallel,
            backend=backend,
        )
        if self.expert_scale is None:
            return routing
        factors = _look_up((routing.ids, self.expert_scale.astype(jnp.float32)), 0)
        return dataclasses.replace(routing, weights=routing.weights * factors)

    def layer(self, index: ArrayLike) -> "MoeBlock":
        """One of the blocks in `jax.tree.map(lambda *a: jnp.stack(a), *blocks)`; see `Experts.layer`."""
        experts = self.experts.layer(index)
        shared = None if self.shared is None else self.shared.layer(index)
        leaves = (f.name for f in dataclasses.fields(self) if not f.metadata.get("static"))
        small = {name: getattr(self, name) for name in leaves if name not in ("experts", "shared")}
        picked = pick_layer(small, checks.index("index", index).clip(-len(self.router)))
        return dataclasses.replace(self, **picked, experts=experts, shared=shared)

    def _normalized(self, x: Array, weight: Array) -> Array:
        rows = x.astype(jnp.float32)
        rows *= lax.rsqrt(jnp.square(rows).mean(axis=-1, keepdims=True) + (self.norm_epsilon or 0.0))
        return (rows * lax.broadcast_to_rank(weight.astype(jnp.float32), x.ndim)).astype(x.dtype)


@mesh.keeping_split
def _look_up(arrays: tuple[Array, Array], outside: int) -> Array:
    indices, table = arrays
    return table.at[indices].get(mode="fill", fill_value=outside, wrap_negative_indices=False)


def _project(x: Array, weight: Array) -> Array:
    # By default, accelerators would round float32 operands, and so change the choice of experts.
    precision = lax.Precision.DEFAULT if x.dtype == weight.dtype == jnp.bfloat16 else lax.Precision.HIGHEST
    return jnp.matmul(x, weight, precision=precision, preferred_element_type=jnp.float32)
