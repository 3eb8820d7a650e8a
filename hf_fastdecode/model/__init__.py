"""Works out what a model's step computes, checks that a CUDA graph may replay it, and runs it on the kernels."""
