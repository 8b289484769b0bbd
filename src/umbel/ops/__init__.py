"""One narrow interface, two back ends."""

from umbel.errors import InputError, UnsupportedError
from umbel.ops.interface import Ops
from umbel.ops.native import NativeOps

PRECISIONS = ("fp32", "bf16", "int8")


def open_ops(device: str, precision: str, threads: int | None, invariant: bool = False) -> Ops:
    """`cpu` is the native back end, `torch` is torch on the CPU, and any other name is a torch device."""
    if precision not in PRECISIONS:
        raise InputError(f"precision {precision!r} is not available; use {', '.join(PRECISIONS)}")
    if device == "cpu":
        return NativeOps(precision, threads)
    if precision == "int8":
        raise UnsupportedError("int8 needs the native kernels: device 'cpu', and a family that Umbel has natively")
    try:
        from umbel.ops.torch import TorchOps
    except ImportError as error:
        raise UnsupportedError(f"device {device!r} needs torch: install Umbel with its 'torch' extra") from error
    return TorchOps("cpu" if device == "torch" else device, precision, threads, invariant)
