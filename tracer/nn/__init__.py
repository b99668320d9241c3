"""The functions of `cinn.nn`."""
