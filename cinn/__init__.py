"""An array compiler for Python."""
