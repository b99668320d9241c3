"""Traces users' functions into loops, branches, checkpoints, derivatives of their own, and callbacks."""
