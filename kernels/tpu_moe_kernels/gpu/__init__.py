"""Mosaic GPU kernels for NVIDIA GPUs."""
