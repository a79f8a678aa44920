"""What the simulator and the checker raise."""


class KernelFault(RuntimeError):
    """A running kernel did something whose result on a chip is undefined."""


class HardwareRuleError(ValueError):
    """A kernel breaks a rule of the chip that lowering to Mosaic does not check."""


class UnsupportedKernelError(NotImplementedError):
    """A kernel uses something that the simulator does not model."""
