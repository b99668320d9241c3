"""Random numbers from explicit keys, with the streams of `jax.random`."""

from cinn._private.exports import exports as _exports

__getattr__, __dir__ = _exports(__name__, "random.")
