"""The processes of a job, and the primitives that move arrays between them."""
