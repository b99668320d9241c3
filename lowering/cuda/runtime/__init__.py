"""The host code that runs a program on a GPU."""
