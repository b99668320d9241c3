"""Reductions over segments, as in `jax.ops`."""

from cinn._private.exports import exports as _exports

__getattr__, __dir__ = _exports(__name__, "ops.")
