"""The torch back end: each kernel's differentiable twin, on any device."""

from umbel.ops.torch.backend import TorchOps

__all__ = ["TorchOps"]
