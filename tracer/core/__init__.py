"""The state of a trace, and the objects that stand for arrays and numbers in it."""
