"""Cascade attention: in a decode step, neighbouring rows read the pages that they share once, as samples do a prompt.

Such a step has a `Segment` for each row, whose `prompt` field tells how they are grouped. In a group's first row it is
the number of positions that the group shares, and in the others it is -1.
"""

import numpy as np

from .kv_cache import KVCache, Segment
from .pages import PAGE

MOST_ROWS = 16  # of a group
_FEWEST_PAGES = 8  # that neighbours must share
_FEWEST_SAVED = 2**14  # positions in a step
_TOKENS, _PROMPT, _PROMPT_LENGTH, _POSITION = map(
    Segment._fields.index, ("tokens", "prompt", "prompt_length", "position")
)


def is_possible(kv: KVCache) -> bool:
    """Rows of different lengths would see different parts of a shared window."""
    return bool(kv.pools) and kv.beams == 1 and not kv.imported and not any(pool.window for pool in kv.pools)


def ungrouped(kv: KVCache, rows: np.ndarray) -> np.ndarray:
    """Each row is a group of its own."""
    members = kv.segments(1, rows)
    members[:, _PROMPT] = members[:, _PROMPT_LENGTH]
    return members


def grouped(members: np.ndarray) -> np.ndarray:
    """A `Segment` for each group, as if its rows had the shared positions for a prompt and were all of the longest."""
    firsts = np.flatnonzero(members[:, _PROMPT] >= 0)
    groups = members[firsts]
    groups[:, _TOKENS], groups[:, _PROMPT_LENGTH] = np.diff(firsts, append=len(members)), groups[:, _PROMPT]
    groups[:, _POSITION] = np.maximum.reduceat(members[:, _POSITION], firsts)
    return groups


def _positions_read(segments: np.ndarray) -> int:
    own = segments[:, _POSITION] - segments[:, _PROMPT_LENGTH]
    return int((segments[:, _PROMPT_LENGTH] + own * segments[:, _TOKENS]).sum())


def segments_for(kv: KVCache, rows: np.ndarray, plain: np.ndarray) -> np.ndarray | None:
    """None unless the step then reads far less than with its `plain` segments."""
    if len(rows) < 2 or not is_possible(kv) or (before := _positions_read(plain)) < _FEWEST_SAVED:
        return None
    tables = kv.tables[0, rows]
    shared = np.logical_and.accumulate(tables[1:] == tables[:-1], 1).sum(1)  # pages, with the row before
    follows = np.append(False, (shared >= _FEWEST_PAGES) & (np.diff(rows) == 1))
    if not follows.any():
        return None
    index, members = np.arange(len(rows)), ungrouped(kv, rows)
    follows &= (index - np.maximum.accumulate(index * ~follows)) % MOST_ROWS != 0
    common = np.where(follows, np.append(0, shared) * PAGE, members[:, _PROMPT]).clip(max=members[:, _PROMPT])
    members[:, _PROMPT] = -1
    members[~follows, _PROMPT] = np.minimum.reduceat(common, np.flatnonzero(~follows))
    after = _positions_read(grouped(members))
    return members if after <= min(before // 2, before - _FEWEST_SAVED) else None
