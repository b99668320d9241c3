"""From a primitive Graph to kernels and library calls."""
