"""The machine, and the way from LLVM IR to loaded code."""
