"""Rewrites of a graph that come before fusion."""
