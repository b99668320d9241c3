"""Activations and normalisations for neural networks."""

from cinn._private.exports import exports as _exports
from cinn.nn import initializers as initializers

__getattr__, __dir__ = _exports(__name__, "nn.", ["initializers"])
