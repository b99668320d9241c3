"""Activations and normalisations for neural networks."""

from cinn._exports import exports as _exports

__getattr__, __dir__ = _exports(__name__, "nn.")
