"""The functions of NumPy that the others are built from."""
