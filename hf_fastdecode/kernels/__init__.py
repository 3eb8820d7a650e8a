"""Triton kernels, one file per job. Private: `hf_fastdecode.ops` is the public face of this work.

Importing any module here imports Triton. `docs/internals.md` explains how the pieces fit.
"""
