"""Linear algebra, as in `jax.scipy.linalg`: a routine that fails gives NaN."""

from cinn._private.exports import exports as _exports

__getattr__, __dir__ = _exports(__name__, "scipy.linalg.")
