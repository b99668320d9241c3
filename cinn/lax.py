"""Control flow and low-level operations, as in `jax.lax`."""

from cinn._control import cond as cond
from cinn._control import fori_loop as fori_loop
from cinn._control import map as map
from cinn._control import scan as scan
from cinn._control import switch as switch
from cinn._control import while_loop as while_loop
from cinn._exports import exports as _exports

__getattr__, __dir__ = _exports(__name__, "lax.")
