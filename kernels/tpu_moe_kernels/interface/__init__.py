"""What the layer and every back end share: the operations, their operands, and the weight type."""
