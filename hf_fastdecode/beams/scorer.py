"""`FusedBeamScorer`."""

from collections.abc import Sequence

import torch

from ..ops import checks
from ..ops.checks import PerRow, TokenIds
from ..ops.sampling import end_id_table
from .search import BeamSearch
from .settings import EarlyStopping, SearchSettings
from .state import Limits, SearchState


class FusedBeamScorer:
    """The settings of a beam search that selects beams and keeps finished hypotheses on the device.

    Pass it to a patched `generate()` as `beam_scorer=`, or drive a search from your own loop with `start`. It holds no
    state, so one scorer can serve many searches at once.

    Args:
        length_penalty: a hypothesis scores `sum of log-probs / length ** length_penalty`, its end token counted.
        early_stopping: True, False or "never", as in transformers.
        diversity_rate: a candidate is ranked as if it had `diversity_rate * rank of its parent beam` more log-prob.
        num_beam_groups: splits the beams into this many searches, whose hypotheses are pooled at the end.
        diversity_penalty: lowers a token's log-prob once for each beam of an earlier group that chose it in this step.
        patience: None, or at least 1. It replaces `early_stopping`: a search ends once `round(patience * num_beams)`
            hypotheses have finished, and keeps the best `num_beams`.

    All but `num_beams` and `num_beam_groups` may be one value per item of the batch.
    """

    patience: PerRow | None = None  # for a scorer that an earlier release pickled

    def __init__(
        self,
        num_beams: int,
        *,
        length_penalty: PerRow = 1.0,
        early_stopping: EarlyStopping = False,
        diversity_rate: PerRow = 0.0,
        num_beam_groups: int = 1,
        diversity_penalty: PerRow = 0.0,
        patience: PerRow | None = None,
    ) -> None:
        self.num_beams = num_beams
        self.length_penalty = length_penalty
        self.early_stopping = early_stopping
        self.diversity_rate = diversity_rate
        self.num_beam_groups = num_beam_groups
        self.diversity_penalty = diversity_penalty
        self.patience = patience
        SearchSettings.of(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def length_divisor(self, lengths: torch.Tensor) -> torch.Tensor:
        """What a hypothesis's summed log-prob is divided by. Override it for another length normalisation.

        `lengths` is an int64 tensor on the CPU, of shape (lengths, items). The result is tabulated ahead of the steps
        that need it, so it must be positive and depend on nothing but `lengths`.
        """
        return lengths.double() ** checks.setting("length_penalty", self.length_penalty, checks.FINITE)

    def start(
        self,
        batch_size: int,
        *,
        max_new_tokens: int,
        eos_token_id: TokenIds | Sequence[Sequence[int]] | None = None,
    ) -> BeamSearch:
        """Begins a search for each item of a batch. `eos_token_id` is an id, a list, or a list for each item."""
        beams = checks.count("num_beams", self.num_beams, checks.MAX_ROWS)
        items = checks.count("batch_size", batch_size, checks.MAX_ROWS // beams)
        steps = int(checks.number("max_new_tokens", max_new_tokens, checks.POSITIVE_COUNT))
        nested = checks.is_per_row(eos_token_id) and any(map(checks.is_per_row, eos_token_id))  # type: ignore[arg-type]
        ends = eos_token_id if nested else [checks.token_ids("eos_token_id", eos_token_id)]  # type: ignore[arg-type]
        table = end_id_table("eos_token_id", ends, items, None, torch.device("cpu"), "item")  # type: ignore[arg-type]
        return BeamSearch(SearchState(self, items, Limits(steps, steps, table, table.shape[1])))
