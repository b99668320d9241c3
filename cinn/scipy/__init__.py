"""Parts of SciPy, as in `jax.scipy`."""

from cinn._exports import exports as _exports
from cinn.scipy import linalg as linalg
from cinn.scipy import special as special
from cinn.scipy import stats as stats

__getattr__, __dir__ = _exports(__name__, "scipy.")
