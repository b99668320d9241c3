"""Turns the jaxprs that JAX traces into graphs."""
