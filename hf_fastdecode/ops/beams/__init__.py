"""`beam_step`."""

import math
from typing import NamedTuple

import torch

from .. import backend, checks
from ..checks import PerRow
from ..counts import Indices
from ..devices import per_row, to_device
from ..penalties import no_ids
from ..sampling import EndIds, end_id_table
from ..stage import NOTHING
from ..state import BeamGroups

MOST_BEAMS = 1024  # one program ranks a search's candidates, each against all
MOST_CANDIDATES = 2**31 - 2**20  # kernels number a search's candidates in int32, with some padding in each row


class BeamStep(NamedTuple):
    """Item `i` owns entries `offsets[i]` to `offsets[i + 1]`, best first. Entries past the last offset are padding."""

    ids: torch.Tensor  # -1 in the padding
    scores: torch.Tensor  # -inf in the padding
    parents: torch.Tensor  # rows of the input; -1 in the padding
    offsets: torch.Tensor


def backend_for_search(chosen: backend.Backend, beams: int, rows: int, vocab: int) -> backend.Backend:
    """For a search that picks `beams` from the continuations of `rows`."""
    if chosen.name == "triton" and beams > MOST_BEAMS:
        return backend.reference_because(f"they take at most {MOST_BEAMS} beams, not {beams}")
    if chosen.name == "triton" and rows * (vocab + 4096) > MOST_CANDIDATES:
        return backend.reference_because(f"{rows} beams of {vocab} tokens are too many")
    return chosen


def _checked_offsets(offsets: Indices, rows: int, device: torch.device) -> torch.Tensor:
    offsets = checks.integer_tensor("offsets", offsets, (1,))
    on_host = offsets.device.type == "cpu"
    if not len(offsets) or (on_host and (offsets[0] != 0 or offsets[-1] > rows or (offsets.diff() < 0).any())):
        raise ValueError(f"`offsets` must start at 0, never fall, and end at or before the {rows} rows of `scores`.")
    return to_device(offsets, device, torch.int64).clamp(0, rows).cummax(0).values  # items must not share scratch


def _row_vector(name: str, values: object, rows: int, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    vector = (
        torch.as_tensor(values, dtype=dtype) if dtype.is_floating_point else checks.integer_tensor(name, values, (1,))
    )
    if vector.ndim != 1:
        raise ValueError(f"`{name}` must hold one value per row, not shape {tuple(vector.shape)}.")
    checks.check_length(name, vector, rows)
    return to_device(vector, device, dtype).contiguous()


def _compact(kept: torch.Tensor, ids: torch.Tensor, scores: torch.Tensor, parents: torch.Tensor) -> BeamStep:
    """Moves the kept entries of (item, beam) arrays to the front, in order."""
    flat = kept.flatten()
    order = flat.logical_not().sort(stable=True).indices
    fills = ((ids, -1), (scores, -math.inf), (parents, -1))
    ids, scores, parents = (values.flatten().where(flat, fill)[order] for values, fill in fills)
    return BeamStep(ids, scores, parents, torch.nn.functional.pad(kept.sum(1).cumsum(0), (1, 0)))


@torch.no_grad()
def beam_step(
    scores: torch.Tensor,
    offsets: Indices,
    num_beams: PerRow,
    *,
    previous_scores: PerRow | None = None,
    previous_ids: Indices | None = None,
    end_ids: EndIds | None = None,
    candidate_ids: torch.Tensor | None = None,
    from_probabilities: bool = False,
) -> BeamStep:
    """Selects the best `num_beams` continuations of each item of a ragged batch.

    Args:
        scores: (beams, candidates) accumulated log-probs; or, if `from_probabilities`, probabilities whose logs are
            added to `previous_scores`. A candidate at -inf (probability 0) is never selected.
        offsets: item `i` owns rows `offsets[i]` to `offsets[i + 1]`. Rows past the last offset are ignored.
        num_beams: for all items, or a list with one for each.
        previous_scores, previous_ids: each beam's score and last token.
        end_ids: one id, one per item, or a matrix of several. A beam whose last token is among them has ended, and
            competes once, with that token and its previous score. An item whose beams have all ended yields nothing.
        candidate_ids: the token of each entry of `scores`, where those are not the whole vocabulary.

    Returns:
        Tensors of a fixed size, `items * num_beams`, with the offsets of each item's entries, so that they can be the
        next step's arguments as they are. Ties go to the lowest row, then the lowest column.
    """
    checks.check_logits("scores", scores)
    (rows, columns), device = scores.shape, scores.device
    offsets = _checked_offsets(offsets, rows, device)
    items = len(offsets) - 1
    widths = checks.setting("num_beams", num_beams, checks.POSITIVE_COUNT)
    checks.check_length("num_beams", widths, items, "item")
    count = int(max(widths.tolist(), default=1) if isinstance(widths, torch.Tensor) else widths)
    probabilities = checks.flag("from_probabilities", from_probabilities)
    if (end_ids is None) != (previous_ids is None):
        raise ValueError("`end_ids` and `previous_ids` tell together which beams have ended: pass both or neither.")
    if (previous_scores is not None) != (probabilities or end_ids is not None):
        raise ValueError("`previous_scores` is needed with `from_probabilities` or `end_ids`, and only then.")
    if candidate_ids is not None:
        candidate_ids = to_device(checks.integer_tensor("candidate_ids", candidate_ids, (2,)), device, torch.int64)
        if candidate_ids.shape != scores.shape:
            raise ValueError(f"`candidate_ids` must be {tuple(scores.shape)}, like `scores`.")
    previous = frozen = None
    if previous_scores is not None:
        previous = _row_vector("previous_scores", previous_scores, rows, device, torch.float32)

    kept = torch.arange(count, device=device) < per_row(widths, items, device, torch.int64)[:, None]
    if end_ids is not None and previous is not None:
        last = _row_vector("previous_ids", previous_ids, rows, device, torch.int64)
        ends = end_id_table("end_ids", end_ids, items, columns if candidate_ids is None else None, device, "item")
        if len(ends) > 1:
            ends = ends[torch.searchsorted(offsets[1:-1].contiguous(), torch.arange(rows, device=device), right=True)]
        ended = ((last[:, None] == ends) & (ends >= 0)).any(1)
        frozen = previous.where(ended, torch.nan)
        live_before = torch.nn.functional.pad((~ended).cumsum(0), (1, 0))
        kept &= (live_before[offsets].diff() > 0)[:, None]
    if not rows or not items:
        nothing = torch.zeros_like(kept, dtype=torch.int64)
        return _compact(nothing.bool(), nothing, nothing.float(), nothing)

    ops = backend_for_search(backend.choose(device), count, rows, columns).ops
    scoring = ops.Scoring(NOTHING, rows, columns, device, from_probabilities=probabilities)
    beam_groups = BeamGroups(
        items, rows, count, running=previous if probabilities else None, frozen=frozen, offsets=offsets
    )
    select = ops.Selector(scoring, beam_groups, log_softmax=False, processed=True)
    select.begin(scores, no_ids(rows, device))
    ids, parents, totals, _ = select(0)
    if candidate_ids is not None:
        ids = candidate_ids[parents, ids]
    if frozen is not None:
        ids = torch.where(ended[parents], last[parents], ids)
    return _compact(kept & (totals != -math.inf), ids, totals, parents)
