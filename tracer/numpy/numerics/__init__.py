"""NumPy's numerical routines: statistics, calculus, polynomials, linear algebra and Fourier transforms."""
