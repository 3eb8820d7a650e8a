"""Gathers a call's `Run` from the parts that have served it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..engine.plan import Plan
from ..engine.request import Request
from ..engine.speculation import SpeculationStats
from ..model.formats.repacking import why_expanded
from ..runner.eager import Forward
from .report import Run


def completed(run: Run, plan: Plan, model: Any, failures: Sequence[str]) -> Run:
    """With what the plan has done, and the `failures` of kernels."""
    reasons = (*run.reasons, *failures, *filter(None, [plan.backend.reason, why_expanded(model)]))
    unfused = plan.names(fused=False)
    if unfused and run.loop == "fused":
        reasons += (f"The scores were written out on every step for {', '.join(unfused)}, which ran unfused.",)
    elif len(plan.links) > 1 and run.loop == "fused":
        reasons += ("The scores were written out on every step, because the processors' order needs several passes.",)
    return replace(run, backend=plan.backend.name, fused=plan.names(fused=True), unfused=unfused, reasons=reasons)


def of_fused_loop(
    forward: Forward, request: Request, stats: SpeculationStats, most_calls: int, failures: Sequence[str]
) -> Run:
    run = Run(
        "fused",
        request.plan.backend.name,
        forward.cuda_graph,
        forward.shared_cache,
        reasons=(*forward.reasons, *request.reasons),
        prefill_tokens=forward.prefill_tokens,
        decode_tokens=forward.decode_tokens,
        cached_tokens=forward.cached_tokens,
        _replay_gap="eager steps" if forward.runs_guidance else forward.replay_gap,
        python_modules=forward.python_modules,
        most_calls=most_calls,
        **vars(stats),
    )
    return completed(run, request.plan, forward.model, failures)
