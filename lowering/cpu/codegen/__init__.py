"""Kernels as LLVM IR with explicit vectors."""
