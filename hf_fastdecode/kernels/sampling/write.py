"""Writes scores out in one pass: bias, penalties, bans, temperature and a filter's cut.

The grid is (row, tile of 4,096 ids). Each program reads and writes the same ids, so the output may be the input.
"""

import triton
import triton.language as tl

from ..overlap import await_previous
from .arguments import CELL, Rules, Step
from .keys import NO_KEY, key_of, pack, to_key
from .scan import TILE
from .scores import INF, existing, load_logits, load_scores


@triton.jit
def write_scores(
    step: Step,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    rules: Rules,
    maxima: tl.tensor,
    cuts: tl.tensor,
    filter_value: tl.tensor,
    banded: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """Columns from the vocabulary's end to `width` get -inf, and a row whose slot is negative is copied as it is."""
    await_previous(overlaps)
    row = tl.program_id(0)
    cells = (tl.program_id(1) * TILE + tl.arange(0, TILE))[:, None]
    lanes = tl.arange(0, CELL)[None, :]
    ids = cells * CELL + lanes
    live, valid = existing(step, cells, lanes)
    wanted = cells
    if cuts is not None:  # a cell that lies wholly under the cut is not read
        cut = tl.load(cuts + 2 * row)
        highest = tl.load(maxima + row.to(tl.int64) * rules.quads * 4 + cells, mask=live, other=NO_KEY)
        wanted = tl.where(highest >= key_of(cut), cells, -1)
    x, read = load_scores(step, rules, row, row, None, None, wanted, lanes)
    if cuts is not None:
        stays = read & (pack(to_key(x), ids) >= cut)
        if banded:
            stays &= pack(to_key(x), ids) <= tl.load(cuts + 2 * row + 1)
        x = tl.where(stays, x, filter_value)
    x = tl.where(valid, x, -INF)
    inside = ids < width.to(tl.int32)
    if rules.slots is not None:
        if tl.load(rules.slots + row) < 0:
            x = load_logits(step, row, ids, inside)
    tl.store(out + row.to(tl.int64) * out_stride + ids, x, mask=inside)
