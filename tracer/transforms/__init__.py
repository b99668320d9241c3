"""Differentiates and maps Python functions inside a trace."""
