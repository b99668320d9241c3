"""The functions of `cinn.random`."""
