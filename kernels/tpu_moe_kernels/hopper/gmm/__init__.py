"""The grouped matmul. Start at `kernel.py`."""
