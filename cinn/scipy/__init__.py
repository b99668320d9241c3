"""Parts of SciPy, as in `jax.scipy`."""

from cinn._private.exports import exports as _exports
from cinn._private.exports import section as _section
from cinn.scipy import linalg as linalg
from cinn.scipy import sparse as sparse
from cinn.scipy import special as special
from cinn.scipy import stats as stats

integrate, ndimage, signal = (_section(f"{__name__}.{x}", f"scipy.{x}.") for x in ("integrate", "ndimage", "signal"))
__getattr__, __dir__ = _exports(__name__, "scipy.", [name for name in globals() if name[0] != "_"])
