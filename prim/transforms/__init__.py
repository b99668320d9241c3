"""Derivatives, batching and the substitution of sizes, from graph to graph."""
