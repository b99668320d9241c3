"""Fourier transforms of many short lines, in native code."""
