"""The functions of `cinn.lax` on arrays."""
