"""Control flow and low-level operations, as in `jax.lax`."""

from cinn._exports import exports as _exports

__getattr__, __dir__ = _exports(__name__, "lax.")
