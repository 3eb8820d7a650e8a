"""Kernels that score, filter and sample a row of logits."""
