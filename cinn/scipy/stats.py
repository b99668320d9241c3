"""The normal distributions of `jax.scipy.stats`."""

from cinn._exports import exports as _exports
from cinn._exports import section as _section

norm = _section(f"{__name__}.norm", "scipy.stats.norm.")
multivariate_normal = _section(f"{__name__}.multivariate_normal", "scipy.stats.multivariate_normal.")
__getattr__, __dir__ = _exports(__name__, "scipy.stats.")
