"""What `last_run` returns, and the warnings about calls that miss the fast path."""

import logging
import weakref
from dataclasses import dataclass, field
from typing import Any

from ..model.reasons import ReplayGap

logger = logging.getLogger("hf_fastdecode")

_warned: "weakref.WeakKeyDictionary[Any, dict[str, object]]" = weakref.WeakKeyDictionary()


def warn_once(model: Any, cause: str, reason: str, outcome: str = "is not on the fast path") -> None:
    mine = object()
    if _warned.setdefault(model, {}).setdefault(cause, mine) is mine:
        logger.warning("hf_fastdecode: %s.generate() %s. %s", type(model).__name__, outcome, reason)


@dataclass(frozen=True)
class Run:
    """What one patched `generate()` used, and why."""

    loop: str  # "fused" or "stock"
    backend: str  # "triton" or "torch"
    cuda_graph: bool = False
    shared_cache: bool = False
    fused: tuple[str, ...] = ()  # class names of the processors that ran inside kernels
    unfused: tuple[str, ...] = ()  # and of those that ran their own code
    reasons: tuple[str, ...] = ()  # one sentence per fast path not taken
    # Token positions that went through the model, padding rows aside. None for the stock loop.
    prefill_tokens: int | None = field(default=None, compare=False)
    decode_tokens: int | None = field(default=None, compare=False)
    drafted: int = field(default=0, compare=False)  # tokens that `speculate` proposed
    accepted: int = field(default=0, compare=False)  # and those of them that were kept
    most_calls: int = field(default=1, compare=False)  # that shared one decode step with this call, itself included
    cached_tokens: int = field(default=0, compare=False)  # of the prompts, which came from an earlier call
    python_modules: tuple[str, ...] = ()  # by name: those whose hooks or forward ran as Python between replayed pieces
    drafter: str | None = field(default=None, compare=False)  # the source of the drafts
    _replay_gap: ReplayGap = field(default=None, compare=False, repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Earlier releases stored no `_replay_gap`, and said the same in these words."""
        if "_replay_gap" not in state:
            reasons = " ".join(state["reasons"])
            no_step = "no step" if "the call ended with its first token" in reasons else None
            state["_replay_gap"] = "eager steps" if "ran eagerly" in reasons else no_step
        vars(self).update(state)

    def _summary(self) -> str:
        is_replayed = self.shared_cache or self.python_modules
        if self.loop == "stock":
            return "in part, the stock loop ran on a replayed forward" if is_replayed else "no, the stock loop ran"
        if not is_replayed:
            return "no, the forward ran eagerly"
        if self._replay_gap == "eager steps":
            return "in part, the forward ran eagerly for some tokens"
        if self._replay_gap == "no step":
            return "yes, with no step to replay"
        if not self.cuda_graph:
            return "yes, as far as a CPU takes it"
        return "yes, the forward was replayed" + " in pieces" * bool(self.python_modules)

    def __str__(self) -> str:
        counted = self.prefill_tokens is not None
        lines = {
            "fast path": self._summary(),
            "loop": self.loop,
            "backend": self.backend,
            "cuda_graph": self.cuda_graph,
            "shared_cache": self.shared_cache,
            "tokens": f"{self.prefill_tokens} prefilled, {self.decode_tokens} decoded" if counted else "not counted",
            **({"cached": f"{self.cached_tokens} prompt tokens"} if self.cached_tokens else {}),
            **({"drafter": self.drafter} if self.drafter else {}),
            **({"drafts": f"{self.accepted} of {self.drafted} accepted"} if self.drafted else {}),
            **({"shared": f"steps with up to {self.most_calls - 1} other calls"} if self.most_calls > 1 else {}),
            **(
                {"in Python": ", ".join(each or "the model" for each in self.python_modules)}
                if self.python_modules
                else {}
            ),
            "fused": ", ".join(self.fused) or "none",
            "unfused": ", ".join(self.unfused) or "none",
            "reasons": f"\n{'':14}".join(self.reasons) or "none",
        }
        return "\n".join(f"{name + ':':14}{value}" for name, value in lines.items())
