"""What every other layer uses: errors, dtypes, limits, and the import of foreign arrays."""
