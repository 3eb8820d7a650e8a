"""`explain`, which predicts a call's `Run` with a dry run."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from transformers import Cache

from .generation.call import Call, Options
from .generation.dry_run import DryRun, Intercepted, Muted
from .generation.keywords import take_keywords
from .generation.report import Run
from .ops.stage import Bias
from .patching import generators
from .seams import intercepting

_INPUTS = ("inputs", "input_ids", "inputs_embeds", "encoder_outputs")


def _some_prompts(model: Any, kwargs: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Dummy inputs, with as many prompts as the call's per-prompt settings have values."""
    settings = take_keywords(kwargs, None, vars(model.generation_config))[0].per_prompt().values()
    rows = next((each.rows or 1 if isinstance(each, Bias) else len(each) for each in settings), 1)
    device = "cpu" if model.device.type == "meta" else model.device  # where accelerate has offloaded the first layer
    ids = torch.ones(rows, 2, dtype=torch.int64, device=device)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def intercepted_call(
    model: Any, given: dict[str, Any], make: Callable[[Any, Options | None], Call], caller: str
) -> list[Any]:
    """Gives `model.generate(**given)` to calls that `make` builds, and returns those. Errors name the `caller`."""
    inner, calls = generators(model)[0], []
    kwargs = {name: copy.deepcopy(each) if isinstance(each, Cache) else each for name, each in given.items()}
    if kwargs.get("streamer") is not None:
        kwargs["streamer"] = Muted(kwargs["streamer"])
    if all(kwargs.get(name) is None for name in (*_INPUTS, inner.main_input_name)):
        if inner.main_input_name != "input_ids":
            raise ValueError(
                f"{type(inner).__name__} takes no text, so `{caller}` needs its `{inner.main_input_name}`."
            )
        kwargs |= _some_prompts(inner, kwargs)

    def make_call(generator: Any, options: Options | None) -> Call:
        calls.append(make(generator, options))
        return calls[-1]

    limits = (kwargs.get(name) or getattr(inner.generation_config, name) for name in ("max_length", "max_new_tokens"))
    if kwargs.get("generation_config") is None and not any(limits):
        kwargs["max_new_tokens"] = 20  # stock's default, about which it would warn
    gpus = {each.device.index for each in model.parameters() if each.is_cuda}
    with torch.random.fork_rng(gpus, device_type="cuda"), intercepting(make_call):
        try:
            model.generate(**kwargs)
        except Exception:  # Such a call has no output for whatever wraps `generate`.
            if not any(isinstance(each, Intercepted) and each.is_decided for each in calls):
                raise
    return calls


def explain(model: Any, **generate_kwargs: Any) -> Run:
    """The `Run` that `model.generate(**generate_kwargs)` would give on an NVIDIA GPU, with the model as it is now.

    It needs no GPU and no patch, and a text model needs no inputs. It runs at most the prompt and one step, changes
    nothing, and raises what the call would raise for a bad setting. It assumes that the call runs to its length limit.
    """
    dry_runs, name = intercepted_call(model, generate_kwargs, DryRun, "explain"), type(generators(model)[0]).__name__
    unseen = Run("stock", "triton", reasons=(f"{name}.generate does not use transformers' loops.",))
    return next((each.run for each in dry_runs if each.run), unseen)
