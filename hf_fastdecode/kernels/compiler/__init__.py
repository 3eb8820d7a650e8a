"""Compiles variants of the kernels side by side, in a helper process, and keeps them in Triton's cache on disk."""
