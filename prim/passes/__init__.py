"""Simplifications and analyses of a whole graph."""
