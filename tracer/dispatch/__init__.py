"""The way from an operator, a method or a call of NumPy to a function on Values."""
