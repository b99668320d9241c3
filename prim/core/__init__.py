"""Values, nodes and graphs, and their evaluation by NumPy."""
