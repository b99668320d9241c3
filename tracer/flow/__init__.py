"""Stages the loops and branches of Python that `syntax` has rewritten."""
