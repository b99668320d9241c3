"""The functions of NumPy that rearrange, sort, search and inspect arrays."""
