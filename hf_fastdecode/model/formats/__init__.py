"""Reads quantised weights as `Layer`s, which the GEMM kernels use in place. Each library's formats have one file.

bitsandbytes and torchao are met inside a step, in the arguments of their ops. The other libraries multiply in ways that
no replay could follow, or expand the whole model first. So `keeping.py` gives their layers our forward for the length
of a call.
"""
