"""Distributions, as in `jax.scipy.stats`."""

from cinn._private.exports import exports as _exports
from cinn._private.exports import section as _section
from cinn.tracer.dispatch.entries import TABLE as _TABLE

_NAMES = sorted({key.split(".")[3] for key in _TABLE if key.startswith("cinn.scipy.stats.") and key.count(".") == 4})
globals().update({name: _section(f"{__name__}.{name}", f"scipy.stats.{name}.") for name in _NAMES})
__getattr__, __dir__ = _exports(__name__, "scipy.stats.", _NAMES)
