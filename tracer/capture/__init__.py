"""Follows what a traced function reads from outside it, so that NumPy is ours there and nothing goes stale."""
