"""The integer algebra of array sizes and kernel indices."""
