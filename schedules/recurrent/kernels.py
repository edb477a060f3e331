"""All that a library holds for recurrent layers."""

from rowloom.schedules.recurrent.convolution import convolution_kernels
from rowloom.schedules.recurrent.delta_rule import delta_rule_kernels
from rowloom.schedules.recurrent.transpose import transpose_kernel
from rowloom.schedules.targets import Target
from rowloom.schedules.tir.lowering import Kernel


def recurrent_kernels(target: Target) -> list[Kernel]:
    return [*delta_rule_kernels(target), *convolution_kernels(target), transpose_kernel(target)]
