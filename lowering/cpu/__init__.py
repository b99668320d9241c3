"""The CPU target: vectorised, multi-threaded kernels through LLVM."""
