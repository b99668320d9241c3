"""From a Graph to running code."""
