"""Runs a chain of steps strip by strip, so that what passes between them is never stored whole.

A strip is a range of units of each step. A step that feeds only the chain runs whichever units its readers need, so
neighbouring strips may both compute a halo, and what it writes lives in a window. The CPU sizes windows for its cache,
and CUDA to save device memory. Each target says what its units are, and turns a layout into work of its own.
"""
