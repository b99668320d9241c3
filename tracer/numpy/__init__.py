"""The functions of the table that NumPy has."""
