"""The router: each token's top K experts and their weights.

    keys = the ranking of 128 tokens, transposed to [E, 128], as integers of the same order
    K times: take the lowest expert that holds each token's largest key, and put it out of play

A token has a lane to itself, so a maximum over experts is elementwise between vector registers, and no step
of the loop crosses lanes. The scores, the order and the weights are those of XLA's router.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_moe_kernels.interface.operands import RouterOptions
from tpu_moe_kernels.interface.ranking import OUT_OF_PLAY, from_keys, to_keys
from tpu_moe_kernels.tpu.tensor_core.chip import LANES, Ref, launch, vmem_budget
from tpu_moe_kernels.xla.routing import scores_and_ranking, weights_of, without_padding

NAME = "tensor_core_route"

# Arrays of [E, 128] words: two buffers for the logits and, as K may be E, for each output; the scratch;
# and five intermediate values.
_LIVE_BLOCKS = 12


def most_experts(chip: pltpu.TpuInfo) -> int:
    """The largest E whose blocks fit the chip's VMEM."""
    return vmem_budget(chip) // (_LIVE_BLOCKS * LANES * 4)


def route(
    logits: Array, options: RouterOptions, bias: Array | None, valid: Array | None, *, chip: pltpu.TpuInfo
) -> tuple[Array, Array]:
    tokens, experts = logits.shape
    if logits.dtype not in (jnp.float32, jnp.bfloat16):
        logits = logits.astype(jnp.float32)
    bias_input = (None, None) if bias is None else (bias.astype(jnp.float32)[None], pl.BlockSpec())
    choices = pl.BlockSpec((options.top_k, LANES), lambda i: (jnp.int32(0), i))
    ids, weights = launch(
        functools.partial(_kernel, options=options),
        name=NAME,
        chip=chip,
        grid=(pl.cdiv(tokens, LANES),),
        inputs=[(logits, pl.BlockSpec((LANES, experts), lambda i: (i, jnp.int32(0)))), bias_input],
        outputs=[
            (jax.ShapeDtypeStruct((options.top_k, tokens), dtype), choices)
            for dtype in (jnp.int32, jnp.float32)
        ],
        scratch=[pltpu.VMEM((experts, LANES), jnp.int32)],
    )
    return without_padding(ids.T, weights.T, valid)


@jax.enable_x64(False)  # Python's numbers would otherwise be 64 bits wide, which Mosaic lacks
def _kernel(
    logits: Ref, bias: Ref | None, ids: Ref, weights: Ref, keys: Ref, *, options: RouterOptions
) -> None:
    scores, ranking = scores_and_ranking(logits[...], options, None if bias is None else bias[...])
    scores = scores.T
    keys[...] = to_keys(ranking.T)
    if options.groups is not None:
        _keep_best_groups(keys, *options.groups)

    @pl.loop(0, options.top_k)
    def _(choice: Array) -> None:
        expert, keys[...] = _take_best(keys[...])
        is_chosen = _row_numbers(scores) == expert
        ids[pl.ds(choice, 1), :] = expert
        weights[pl.ds(choice, 1), :] = jnp.where(is_chosen, scores, 0.0).sum(axis=0, keepdims=True)

    weights[...] = weights_of(weights[...], options, axis=0)


def _row_numbers(like: Array) -> Array:
    return lax.broadcasted_iota(jnp.int32, like.shape, 0)


def _largest(keys: Array) -> Array:
    return keys.max(axis=0, keepdims=True)


def _take_best(keys: Array) -> tuple[Array, Array]:
    """The first row that holds each lane's largest key, and the keys with that one out of play."""
    row = _row_numbers(keys)
    best = jnp.where(keys == _largest(keys), row, len(keys)).min(axis=0, keepdims=True)
    return best, jnp.where(row == best, OUT_OF_PLAY, keys)


def _keep_best_groups(keys: Ref, count: int, kept: int) -> None:
    """Sets all but the `kept` best groups to -inf. A group counts as the sum of its best two members."""
    size = keys.shape[0] // count

    def add_merit(group: Array, merits: Array) -> Array:
        members = keys[pl.ds(group * size, size), :]
        merit = from_keys(_largest(members))
        if size > 1:
            merit += from_keys(_largest(_take_best(members)[1]))
        return jnp.where(_row_numbers(merits) == group, to_keys(merit), merits)

    def keep_next_group(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        merits, survivors = state
        group, merits = _take_best(merits)
        member = _row_numbers(survivors) - group * size
        return merits, jnp.where((member >= 0) & (member < size), keys[...], survivors)

    merits = lax.fori_loop(0, count, add_merit, jnp.zeros((count, LANES), jnp.int32))
    nobody = to_keys(jnp.full(keys.shape, -jnp.inf, jnp.float32))
    keys[...] = lax.fori_loop(0, kept, keep_next_group, (merits, nobody))[1]
