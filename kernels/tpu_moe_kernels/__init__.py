"""The kernels behind `tpu_moe`: arrays in, arrays out. Nothing here imports `tpu_moe`."""
