"""Runs CUDA source on the CPU, with checks on every access."""
