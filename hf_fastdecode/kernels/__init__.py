"""Triton kernels, one file per job. Private: `hf_fastdecode.ops` is the public face of this work.

Importing a module here imports Triton, except `ahead.py`, `driver.py`, `failures.py` and `sampling/outliers.py`.
`docs/internals.md` explains how the pieces fit.
"""
