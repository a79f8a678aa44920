import jax

from tpu_moe_kernels.gpu.hopper.backend import OLDEST_JAX

# Packing is plain JAX. The other modules import Mosaic GPU as it is from that version on.
collect_ignore = ["test_compile.py", "test_kernels.py"] if jax.__version_info__ < OLDEST_JAX else []
