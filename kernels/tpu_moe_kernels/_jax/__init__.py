"""The only place in this package that imports JAX's private modules, or that depends on its version."""
