"""The basic primitives, each with all its rules."""
