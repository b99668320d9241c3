"""What the public modules are made of. `jit` joins tracing and lowering here."""
