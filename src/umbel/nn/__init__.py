"""A model as a torch module, for people with their own loss. Needs the `torch` extra."""

from umbel.nn.looped import LoopedModule, LoopOutputs
from umbel.nn.tree import TreeModule

__all__ = ["LoopOutputs", "LoopedModule", "TreeModule"]
