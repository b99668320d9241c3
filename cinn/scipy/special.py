"""Special functions, as in `jax.scipy.special`."""

from cinn._exports import exports as _exports

__getattr__, __dir__ = _exports(__name__, "scipy.special.")
