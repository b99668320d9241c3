"""Linear algebra, as in `jax.numpy.linalg`: a routine that fails gives NaN."""

from numpy.linalg import LinAlgError as LinAlgError

from cinn._private.exports import exports as _exports

__getattr__, __dir__ = _exports(__name__, "linalg.", ["LinAlgError"])
