"""Vectorised dynamic time warping for Whisper's word timestamps. Stock loops over the cells in Python."""

import numpy as np


def warp(costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The tokens and frames on the cheapest path through (token, frame), with stock's rounding and ties.

    The cells of an anti-diagonal do not depend on one another, so the tables are held as (token + frame, token).
    """
    tokens, frames = costs.shape
    token, frame = np.ogrid[1 : tokens + 1, 1 : frames + 1]
    skewed = np.full((tokens + frames + 1, tokens + 1), np.inf)
    skewed[token + frame, token] = costs
    totals = np.full(skewed.shape, np.inf, np.float32)
    totals[0, 0] = 0
    takes_token, takes_frame = np.zeros(skewed.shape, bool), np.ones(skewed.shape, bool)
    with np.errstate(invalid="ignore"):
        for diagonal in range(2, len(totals)):
            both, above, before = totals[diagonal - 2, :-1], totals[diagonal - 1, :-1], totals[diagonal - 1, 1:]
            from_both, from_above = both < np.minimum(above, before), above < np.minimum(both, before)
            totals[diagonal, 1:] = skewed[diagonal, 1:] + np.where(from_both, both, np.where(from_above, above, before))
            takes_token[diagonal, 1:], takes_frame[diagonal, 1:] = from_both | from_above, ~from_above

    path, row, column = [], tokens, frames
    while row or column:
        path.append((row - 1, column - 1))
        cell = row + column, row
        row, column = (row - int(takes_token[cell]), column - int(takes_frame[cell])) if column else (row - 1, 0)
    rows, columns = np.array(path[::-1], np.int64).reshape(-1, 2).T
    return rows, columns
