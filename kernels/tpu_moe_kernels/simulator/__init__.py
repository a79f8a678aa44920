"""Runs, lowers and checks TPU kernels with no TPU."""

from tpu_moe_kernels.simulator.chips import Chip, chip_mesh, lower_for_chip, trace_for_chip
from tpu_moe_kernels.simulator.errors import HardwareRuleError, KernelFault, UnsupportedKernelError
from tpu_moe_kernels.simulator.launch import Instructions, KernelRun
from tpu_moe_kernels.simulator.rules import CheckedKernel, check_hardware_rules
from tpu_moe_kernels.simulator.simulation import Simulation, active_chip, simulate

__all__ = [
    "CheckedKernel",
    "Chip",
    "HardwareRuleError",
    "Instructions",
    "KernelFault",
    "KernelRun",
    "Simulation",
    "UnsupportedKernelError",
    "active_chip",
    "check_hardware_rules",
    "chip_mesh",
    "lower_for_chip",
    "simulate",
    "trace_for_chip",
]
