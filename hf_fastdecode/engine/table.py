"""The progress of every row in an engine, whichever call it belongs to."""

import numpy as np

NEVER = np.iinfo(np.int64).max

_ROW = np.dtype(
    [
        ("owner", object),  # the row's call. None in a free slot.
        ("row", np.int64),  # its place in that call
        ("start", np.int64),  # the width of the call's prompts
        ("steps", np.int64),  # tokens drawn. A draw that has not been read back counts as one.
        ("limit", np.int64),  # of its steps. It falls when the row meets an end id.
        ("stop", np.int64),  # its steps when it met an end id or a stopping criterion, or NEVER
        ("idle", bool),  # whether it draws no more
    ],
    align=True,
)


def new_rows(start: int, limits: np.ndarray) -> np.ndarray:
    rows = np.zeros(len(limits), _ROW)
    rows["row"], rows["start"], rows["limit"], rows["stop"] = np.arange(len(rows)), start, limits, NEVER
    return rows


class SequenceTable:
    """A row keeps its *slot* for as long as its call is in the engine. `table["steps"]` is a column, by slot."""

    def __init__(self) -> None:
        self.rows = np.zeros(0, _ROW)

    def __getitem__(self, column: str) -> np.ndarray:
        return self.rows[column]

    def add(self, owner: object, rows: np.ndarray) -> np.ndarray:
        """Returns their slots, which rise. In an empty table they are 0, 1, 2, ..."""
        free = np.flatnonzero(np.equal(self["owner"], None))[: len(rows)]  # type: ignore[call-overload]
        slots = np.append(free, len(self.rows) + np.arange(len(rows) - len(free)))
        self.rows = np.append(self.rows, rows[len(free) :])
        self.rows[slots] = rows
        self["owner"][slots] = owner
        return slots

    def remove(self, slots: np.ndarray) -> np.ndarray:
        """Returns the rows, which another table can take."""
        self["owner"][slots] = None
        return self.rows[slots]
