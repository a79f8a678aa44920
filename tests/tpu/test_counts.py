"""What the layer launches and multiplies, for Qwen3.5-397B-A17B on one of eight expert shards on v7x."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import tpu_moe
from benchmarks.compiler_passes.cases import Case
from benchmarks.tensor_core_traffic import random_group_sizes
from tests.tpu.test_lowering import QWEN
from tpu_moe_kernels.simulator import lower_for_chip, trace_for_chip

SHARD = dataclasses.replace(QWEN, num_experts=QWEN.num_experts // 8)
FP8 = jnp.float8_e4m3fn


@pytest.fixture(autouse=True)
def no_versions_set(set_versions):
    set_versions(None, None)


def equations(case):
    def walk(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            for inner in jaxprs_in_params(equation.params):
                yield from walk(inner)

    return list(walk(trace_for_chip(case.layer, *case.arguments("v7x"), chip="v7x").jaxpr))


def products(case, dtype):
    """The (rows, depth) of each product with weights of `dtype`."""
    dots = [e for e in equations(case) if e.primitive.name == "dot_general"]
    return {dot.invars[0].aval.shape for dot in dots if dot.invars[1].aval.dtype == dtype}


@pytest.mark.parametrize(("tokens", "launches"), [(16, 0), (8192, 2)])
def test_sparse_core_launches_with_fp8_activations(tokens, launches):
    case = Case(SHARD, tokens, "fp8", options={"activation_dtype": FP8})
    text = lower_for_chip(case.layer, *case.arguments("v7x"), chip="v7x").as_text()
    assert len(re.findall(r'kernel_name = "ragged_', text)) == launches


@pytest.mark.parametrize("version", ["v1", "v2", "one_hot"])
def test_no_top_k_and_no_sort_of_two_operands(set_versions, version):
    set_versions(version, version)
    found = equations(Case(SHARD, 1024, router={"score": "sigmoid", "groups": (8, 4)}))
    assert not [e for e in found if e.primitive.name == "top_k"]
    assert [(len(e.invars), e.params["is_stable"]) for e in found if e.primitive.name == "sort"] == [
        (1, False)
    ]


def test_at_256_tokens_every_experts_rows_fit_one_pass_of_32():
    assert min(rows for rows, _ in products(Case(SHARD, 256), jnp.bfloat16)) == 32
    sizes = random_group_sizes(QWEN, 256, shards=8)
    # A pass starts at a whole register of bfloat16 rows.
    assert ((np.cumsum(sizes) - sizes) % 16 + sizes).max() <= 32


@pytest.mark.parametrize(
    ("weight_block", "activation_block", "depth"),
    [((None, 1), None, 1024), ((None, 1), 256, 256), ((256, 128), 512, 256), ((128, 128), None, 128)],
)
def test_fp8_products_are_as_deep_as_both_scales_allow(weight_block, activation_block, depth):
    options = {"activation_dtype": FP8, "activation_block": activation_block}
    case = Case(SHARD, 8192, "fp8", {"block_shape": weight_block}, options)
    assert {found for _, found in products(case, FP8)} == {depth}


def test_the_weights_have_three_buffers():
    case = Case(SHARD, 8192, "fp8")
    x, experts, logits = case.arguments("v7x")
    with tpu_moe.simulate("v7x"):
        routing = jax.eval_shape(lambda logits: tpu_moe.route(logits, SHARD.top_k), logits)
        steps = tpu_moe.explain(x, experts, routing).steps
    assert ["3 weight buffers" in step.detail for step in steps if "gmm" in step.kernel] == [True, True]
