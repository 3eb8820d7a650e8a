"""Kernels of the beam step."""
