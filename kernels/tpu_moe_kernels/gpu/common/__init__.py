"""The kernels and helpers that need nothing particular to one GPU architecture."""
