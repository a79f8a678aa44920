"""One of two processes with four CPU devices each: `python -m tests.parallel.two_hosts INDEX PORT`."""

import functools
import sys

import jax
import numpy as np
from jaxlib import _jax

import tpu_moe
from tests.inputs import normal
from tests.parallel.meshes import awkward_layer, placed_shared, split, spread
from tests.targets import assert_close
from tpu_moe import reference
from tpu_moe.parallel import place_from


def main(index, address):
    jax.config.update("jax_num_cpu_devices", 4)
    # Gloo would listen at the address of the machine's name, and JAX has no setting for that.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.distributed.initialize(
        address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    x, experts, _, shared = awkward_layer(0, "float32", tokens=16)
    logits = normal(np.random.default_rng(0), (16, 11), "float32")
    routing = tpu_moe.Routing(*reference.route(logits, 3))
    expected, asked = reference.fused_moe_gmm(x, experts, routing, shared=shared), set()

    def read(ids, columns):
        asked.update(range(ids.start, ids.stop))
        return tpu_moe.Experts(
            experts.gate[ids, :, columns],
            experts.up[ids, :, columns],
            experts.down[ids, columns],
            gate_bias=experts.gate_bias[ids, columns],
            up_bias=experts.up_bias[ids, columns],
            down_bias=experts.down_bias[ids],
        )

    mesh = spread("ep_tp").mesh
    parallel = tpu_moe.Parallel(mesh, token_axis="e", expert_axis="e", tensor_axis="t", chunk_tokens=8)
    placed = place_from(read, parallel, num_experts=11, intermediate_size=20, column_block=1)
    assert asked == set([range(6), range(6, 11)][index])

    x, logits, gate = split(parallel, jax.tree.map(np.asarray, (x, logits, shared[1])))
    shared = placed_shared((shared[0], gate), parallel)
    y = tpu_moe.fused_moe_gmm(x, placed, tpu_moe.route(logits, 3), shared=shared, parallel=parallel)
    for shard in y.addressable_shards:
        assert_close(shard.data, expected[shard.index], "float32")
    print("rows", sorted({shard.index[0].start for shard in y.addressable_shards}))


if __name__ == "__main__":
    main(int(sys.argv[1]), f"127.0.0.1:{sys.argv[2]}")
