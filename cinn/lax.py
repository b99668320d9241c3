"""Control flow and low-level operations, as in `jax.lax`."""

from cinn._private.control import cond as cond
from cinn._private.control import custom_linear_solve as custom_linear_solve
from cinn._private.control import custom_root as custom_root
from cinn._private.control import fori_loop as fori_loop
from cinn._private.control import map as map
from cinn._private.control import scan as scan
from cinn._private.control import switch as switch
from cinn._private.control import while_loop as while_loop
from cinn._private.exports import exports as _exports
from cinn._private.exports import section as _section
from cinn.tracer.lax.basics import Precision as Precision
from cinn.tracer.lax.basics import RoundingMethod as RoundingMethod
from cinn.tracer.lax.indexing import GatherDimensionNumbers as GatherDimensionNumbers
from cinn.tracer.lax.indexing import GatherScatterMode as GatherScatterMode
from cinn.tracer.lax.indexing import ScatterDimensionNumbers as ScatterDimensionNumbers
from cinn.tracer.lax.windows import ConvDimensionNumbers as ConvDimensionNumbers
from cinn.tracer.transforms.lanes import all_gather as all_gather
from cinn.tracer.transforms.lanes import axis_index as axis_index
from cinn.tracer.transforms.lanes import axis_size as axis_size
from cinn.tracer.transforms.lanes import pmax as pmax
from cinn.tracer.transforms.lanes import pmean as pmean
from cinn.tracer.transforms.lanes import pmin as pmin
from cinn.tracer.transforms.lanes import ppermute as ppermute
from cinn.tracer.transforms.lanes import psum as psum

linalg = _section(f"{__name__}.linalg", "lax.linalg.")
__getattr__, __dir__ = _exports(__name__, "lax.", [name for name in globals() if name[0] != "_"])
