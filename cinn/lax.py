"""Control flow and low-level operations, as in `jax.lax`."""

from cinn._control import cond as cond
from cinn._control import fori_loop as fori_loop
from cinn._control import map as map
from cinn._control import scan as scan
from cinn._control import switch as switch
from cinn._control import while_loop as while_loop
from cinn._exports import exports as _exports
from cinn._exports import section as _section
from cinn.tracer.numpy.lax import Precision as Precision
from cinn.tracer.numpy.lax import RoundingMethod as RoundingMethod
from cinn.tracer.numpy.lax_indexing import GatherDimensionNumbers as GatherDimensionNumbers
from cinn.tracer.numpy.lax_indexing import GatherScatterMode as GatherScatterMode
from cinn.tracer.numpy.lax_indexing import ScatterDimensionNumbers as ScatterDimensionNumbers
from cinn.tracer.numpy.windows import ConvDimensionNumbers as ConvDimensionNumbers

linalg = _section(f"{__name__}.linalg", "lax.linalg.")
__getattr__, __dir__ = _exports(__name__, "lax.")
