"""The only place in this package that knows JAX's internals."""
