"""The primitives that become library calls or matrix products."""
