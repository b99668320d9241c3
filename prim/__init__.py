"""The IR, its primitives and composites, and the transforms from graph to graph."""
