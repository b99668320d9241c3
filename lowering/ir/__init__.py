"""Kernels and programs: what they are, how they print, and what they move."""
