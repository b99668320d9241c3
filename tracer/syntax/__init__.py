"""Rewrites the source of a function where its bytecode alone cannot be traced."""
