"""Which scores top-n-sigma leaves out of its standard deviation. Both backends read this, so it imports no Triton.

A finite ban or a large penalty would inflate the deviation until the filter kept everything. So outliers are clipped,
by their *gap* to the row's best score.
"""

NEVER_BEYOND = 100.0  # a larger gap never counts: in float32 its probability is about to underflow
MEAN_GAPS = 3.0  # nor does one of more than so many times the mean of the gaps that still count
ALWAYS_WITHIN = 10.0  # unless it is as small as this
ROUNDS = 4  # of clipping, each of which lowers that mean
