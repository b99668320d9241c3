"""The IR, its primitives and composites, and the transforms from graph to graph."""

from cinn.prim.ops import elementwise as elementwise  # Value's operators need it.
