"""The IR, its primitives and composites, and the transforms from graph to graph."""

# These give `Value` its operators, and give earlier primitives the rules that need later ones.
from cinn.prim.composites import partials as partials
from cinn.prim.ops import reductions as reductions
