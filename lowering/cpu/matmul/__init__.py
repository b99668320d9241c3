"""Matrix products in our own thread pool: a plan for each shape, run by routines that all shapes share."""
