"""The operations other than the layer, each beside its backward pass."""
