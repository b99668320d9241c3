"""Loops and branches, from their form in a graph to instructions."""
