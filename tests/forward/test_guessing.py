"""A short prefill is replayed before the guards are checked. A wrong guess must leave no trace."""

import gc
import weakref

import pytest
import torch

from hf_fastdecode.model.guards import Guards
from hf_fastdecode.runner.graph_runner import GraphRunner
from hf_fastdecode.runner.guessing import Guess, WrongGuess

from ..helpers import DEVICE
from ..models import prompts
from .helpers import compare, fresh, with_lora
from .test_changes import CALL, CHANGES, negate_the_logits


@pytest.fixture
def events(monkeypatch):
    seen = []

    def note(owner, name, label):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **more: seen.append(label) or original(*args, **more))

    note(Guards, "__init__", "guards")
    note(GraphRunner, "run", "step")
    note(WrongGuess, "__init__", "wrong")
    return seen


def settled(model, events, **call):
    """A model whose next call guesses."""
    for _ in range(3):
        events.clear()
        compare(model, **prompts(), **CALL, **call)
    assert events[:2] == ["step", "guards"] and events.count("guards") == 1
    events.clear()
    return model


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_model_has_settled(name, events):
    change, _ = CHANGES[name]
    change(model := settled(fresh("llama"), events))
    compare(model, **prompts(), **CALL)


@pytest.mark.parametrize(
    "call", [{"do_sample": True}, {"num_beams": 2}, {"do_sample": True, "num_return_sequences": 2}]
)
@pytest.mark.parametrize("rows", [2, 7], ids=["captured shape", "new shape"])
def test_a_wrong_guess_draws_nothing_and_captures_nothing(call, rows, events):
    attention = (model := settled(fresh("llama"), events, **call)).model.layers[1].self_attn
    scaling, inputs = attention.scaling, prompts(rows)
    for attention.scaling in (0.01, scaling):
        compare(model, **inputs, **CALL, **call)
    assert events.count("wrong") == 1


def test_a_new_hook_runs(events):
    negate_the_logits(model := settled(fresh("llama"), events))
    compare(model, None, "hooks", **prompts(), **CALL)
    assert events.count("wrong") == 1


def test_an_adapter_that_is_turned_off(events):
    with (model := settled(with_lora(fresh("llama"), task_type="CAUSAL_LM"), events)).disable_adapter():
        compare(model, **prompts(), **CALL)
    assert events.count("wrong") == 1


def test_nothing_is_replayed_on_memory_that_was_freed(events):
    weight = (model := settled(fresh("llama"), events)).lm_head.weight
    memory, values = weight.untyped_storage(), weight.detach().clone()
    weight.data = values
    memory.resize_(0)  # as FSDP does
    compare(model, **prompts(), **CALL)
    assert events[0] == "guards" and "wrong" not in events


def test_a_call_with_a_callback_never_guesses(events):
    model = settled(fresh("llama"), events)
    compare(model, **prompts(), **CALL, logits_processor=[lambda ids, scores: scores])
    assert events[0] == "guards"


def test_a_guess_keeps_no_weight_alive():
    guess = Guess(model := fresh("llama"), DEVICE, Guards(model, DEVICE))
    assert guess.hold(model, DEVICE)
    memory = weakref.ref(model.lm_head.weight.untyped_storage())
    model.lm_head.weight = torch.nn.Parameter(torch.zeros_like(model.lm_head.weight))
    gc.collect()
    assert memory() is None and guess.hold(model, DEVICE) is None
