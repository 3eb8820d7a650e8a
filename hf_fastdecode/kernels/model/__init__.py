"""Kernels for the layers of a model."""
