"""Builds the tables for a stage's rarer steps, such as n-grams and DRY, and binds the launches before a scan."""

import math
import struct
from typing import TYPE_CHECKING, Any

import torch
import triton.language as tl

from ...kernels.launch import Launch, Long
from ...kernels.sampling import arguments
from ...kernels.sampling import follow as kernels
from ...kernels.sampling.row_statistics import judge
from ..checks import MAX_VOCAB
from ..counts.launcher import History
from ..devices import id_tensor
from .cutting import SWEEPING
from .histories import DEAREST_REPEAT
from .packing import divisor_of

if TYPE_CHECKING:
    from .launcher import Scoring

_WITH_FACTS = ("trie", "length_decay", "timestamps", "top_n_sigma", "renormalise")


def extras_of(scoring: "Scoring") -> arguments.Extras:
    stage, rows, cells = scoring.stage, scoring.rows, 4 * scoring.quads
    found: dict[str, Any] = {}
    if (penalty := stage.encoder_repetition_penalty) is not None and stage.encoder_ids is not None:
        seen = History(rows, scoring.vocab, scoring.device, counts=False)
        seen.add(scoring.for_rows(stage.encoder_ids), None, counted=False)
        found |= {"echoed": seen.tallies.seen, "echo": penalty, "echo_divisor": divisor_of(penalty)}
    if stage.dry_multiplier is not None:
        found |= {
            "repeating": scoring.empty(rows, cells),
            "repeat_costs": scoring.empty(rows, cells * arguments.CELL.value),
        }
    if stage.penalty_exempt_ids:
        found["exempt"] = scoring.plane(stage.penalty_exempt_ids)
    if stage.trie is not None or stage.grammar is not None:
        found |= {"allowed": scoring.empty(rows, cells), "together": scoring.rescued_together}
    if (decay := stage.length_decay) is not None:
        found |= {"decaying": scoring.plane(decay.ids), "spares_infinity": decay.spares_infinity}
    if (times := stage.timestamps) is not None:
        found |= {"first_time": times.first_time, "weighs_times": times.weighs}
    if stage.has(_WITH_FACTS):
        found["facts"] = scoring.empty(rows, arguments.FACTS.value, dtype=torch.float32)
    return arguments.Extras(
        **found,
        removes_invalid=stage.remove_invalid,
        sigmas=scoring.value("top_n_sigma"),
        renormalises=None if stage.filters else stage.renormalise,
    )


def _followed(scoring: "Scoring") -> dict[str, Any]:
    stage, device, value = scoring.stage, scoring.device, scoring.value
    found: dict[str, Any] = {}
    if stage.no_repeat_ngram_size:
        found["ngrams"] = kernels.Ngrams(min(stage.no_repeat_ngram_size, 2**30))
    if stage.encoder_ngrams is not None:
        table = scoring.for_rows(stage.encoder_ngrams)
        found["encoder_ngrams"] = kernels.Ngrams(table.shape[2], table.flatten(), table.shape[1])
    if scoring.bias is not None and (phrases := scoring.bias.phrases).groups:
        ends = (phrases.last_ids, scoring.bias.bases.flatten(), len(phrases.last_ids))
        found["phrases"] = kernels.Phrases(phrases.table, len(phrases.groups), phrases.ids, phrases.amounts, *ends)
    if stage.dry_multiplier is not None:
        numbers, padding = map(value, ("dry_multiplier", "dry_base", "dry_allowed_length")), stage.dry_padding
        skipped = (None, None) if padding is None else (padding.to(device).flatten(), padding.shape[1])
        found["dry"] = kernels.Dry._make(
            [*numbers, DEAREST_REPEAT, scoring.plane(stage.dry_sequence_breakers), *skipped]
        )
    if stage.trie is not None:
        edges = stage.trie.trie._table(device)
        found["trie"] = kernels.Trie(edges, Long(len(edges)), MAX_VOCAB, value("trie_from"))
    if stage.length_decay is not None:
        bits = struct.unpack("q", struct.pack("d", math.log(stage.length_decay.factor)))
        found["decay"] = kernels.Decay(id_tensor(bits, device), value("decay_from"))
    if (times := stage.timestamps) is not None:
        found["times"] = kernels.Times(times.first_special, times.latest_opening, value("times_from"))
    return found


def history_launch(scoring: "Scoring") -> Launch | None:
    """Updates the tables that depend on each row's ids. It takes `id_arguments(ids)` and the length."""
    if not (found := _followed(scoring)):
        return None
    return Launch(
        kernels.follow, scoring.device, (scoring.rows, 1), scoring.vocab, scoring.rules, kernels.Followed(**found)
    )


def row_statistics_launches(
    scoring: "Scoring", rules: arguments.Rules, masses: torch.Tensor | None = None
) -> list[Launch]:
    """One launch for each statistic of a row's scores that the rules need. Each takes the step."""
    extras = rules.extras
    needed = (
        (arguments.RESCUED, extras.together),
        (arguments.TEXT_ENDS, extras.weighs_times or None),
        (arguments.FLOOR, extras.sigmas),
        (arguments.PEAK, extras.renormalises),
    )

    def launch(fact: tl.constexpr) -> Launch:
        programs = scoring.rows // (extras.together if fact is arguments.RESCUED else 1)
        return Launch(judge, scoring.device, (programs, 1), rules, masses, fact, size=SWEEPING)

    return [launch(fact) for fact, setting in needed if setting is not None]
