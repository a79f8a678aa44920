"""A layer's weights: as users give them, as they are stored, and as kernels read them."""
