"""Compares a patched model of any type with stock, and writes the tables of docs/models.md from the outcomes.

python -m tests.sweep [TYPE ...] > outcomes.jsonl      # `--part K N` takes every Nth type, for one of N processes
python -m tests.sweep --write < outcomes.jsonl
"""

import argparse
import collections
import inspect
import json
import os
import re
import sys
import traceback
import warnings
from pathlib import Path

import torch
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode.cache.kv_cache import PAGE
from hf_fastdecode.hf import cache_api, loops

from .architectures import CATALOGUE, build, missing_layers
from .engine.helpers import shortest_prefix
from .helpers import ON_GPU, random_state
from .models import VOCAB, run
from .speculation.helpers import knowing

MODES = {"greedy": {"do_sample": False}, "sampling": {"do_sample": True, "top_p": 0.9}, "beams": {"num_beams": 3}}
PAGE_OF_MODELS = Path(__file__).parents[1] / "docs" / "models.md"


def stock_results(model, inputs, tokens):
    """For each mode that stock itself can run, its keywords, its output and the generator's state."""
    call = inputs | {"min_new_tokens": tokens, "max_new_tokens": tokens, "repetition_penalty": 1.2}
    call |= {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
    results = {}
    for mode, settings in MODES.items():
        try:
            results[mode] = (call | settings, run(model, **call | settings), random_state())
        except Exception:
            if mode == "greedy":
                raise
    ragged = inputs | {"do_sample": True, "eos_token_id": list(range(3, VOCAB, 6)), "max_new_tokens": tokens}
    ragged |= {"num_return_sequences": 3 if "beams" in results else 1}
    if "sampling" in results:
        results["ragged ends"] = (ragged, run(model, **ragged), random_state())
    return results


def continued(model, call, output):
    """The logits of two more tokens that stock makes on a returned cache. None where that takes other inputs."""
    cache = output.get(cache_api.cache_field())
    if model.config.is_encoder_decoder or loops.generate_wrapper(model) or type(cache) is not hf.DynamicCache:
        return None
    ids, mask = output.sequences, call["attention_mask"]
    key = "cache_params" if "cache_params" in inspect.signature(model.forward).parameters else cache_api.cache_field()
    inputs = {"input_ids": ids, "attention_mask": torch.nn.functional.pad(mask, (0, len(output.logits)), value=1)}
    settings = {"max_new_tokens": 2, "min_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    return run(model, **inputs, **settings, **{key: cache}, do_sample=False).logits


def assert_close(ours, theirs, mode):
    ours, theirs = (torch.stack(each).nan_to_num(neginf=0) for each in (ours, theirs))
    assert (ours - theirs).abs().max() <= 2e-3 * theirs.std(), mode


def assert_same(model, actual, expected, mode):
    """XLM's tiny model gives two hypotheses one score."""
    assert type(actual) is type(expected), mode
    if isinstance(expected, torch.Tensor):
        assert actual.tolist() == expected.tolist(), mode
        return
    assert list(actual) == list(expected), mode
    if not (model.config.model_type == "xlm" and mode == "beams"):
        assert actual.sequences.tolist() == expected.sequences.tolist(), mode
    else:
        assert torch.equal(actual.sequences_scores, expected.sequences_scores), mode
    assert_close(actual.logits, expected.logits, mode)


def compare(model, results):
    """Returns the reasons why the forward was not replayed, and the classes of the modules that ran as Python."""
    fd.patch(model)
    reasons, outputs, in_python = [], {}, set()
    for mode, (call, expected, state) in results.items():
        outputs[mode] = run(model, **call)
        assert_same(model, outputs[mode], expected, mode)
        assert torch.equal(random_state(), state), mode
        if (used := fd.last_run(model)) is None:
            reasons.append("it has a `generate` of its own")
            continue
        slow = [
            each.partition("because ")[2].rstrip(".") for each in used.reasons if re.search("eagerly|stock loop", each)
        ]
        assert slow or ((used.shared_cache or used.python_modules) and (used.cuda_graph or not ON_GPU)), used
        reasons += slow
        in_python |= {type(model.get_submodule(name)).__name__ for name in used.python_modules}
    fd.unpatch(model)
    call, expected, _ = results["greedy"]
    if not reasons and (theirs := continued(model, call, expected)) is not None:
        assert_close(continued(model, call, outputs["greedy"]), theirs, "continued")
    return list(dict.fromkeys(reasons)), sorted(in_python)


def why_no_drafts(model, results):
    """Repeats the last call with drafts of which some are wrong. None if it speculated."""
    call, expected, state = list(results.values())[-1]
    with fd.patched(model), knowing(getattr(expected, "sequences", expected), 5):
        assert_same(model, run(model, **call, speculate=True, speculate_tokens=3), expected, "speculation")
    assert torch.equal(random_state(), state), "speculation"
    return next(
        (each.partition("because ")[2][:-1] for each in fd.last_run(model).reasons if "`speculate`" in each), None
    )


def why_its_own_prefill(model, results):
    """Repeats the greedy call. None if the engine prefilled it, and for encoder-decoders."""
    with fd.patched(model):
        run(model, **results["greedy"][0] | {"min_new_tokens": 1, "max_new_tokens": 1})
    reasons = (each for each in fd.last_run(model).reasons if each.startswith("The prefill ran"))
    return next((each.partition("because ")[2][:-1] for each in reasons), None)


def compare_with_each_image_twice(model, inputs):
    inputs = {name: torch.cat([each, each]) for name, each in inputs.items()}
    inputs["input_ids"][-1, -1] = 9
    call = inputs | {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True, "do_sample": False}
    expected = run(model, **call)
    with fd.patched(model):
        assert_same(model, run(model, **call), expected, "repeated images")


def compare_with_cached_prefixes(model, inputs):
    """Four turns of a chat, for a model whose prompts the engine prefills. A tiny one has too few positions for 256."""
    call = inputs | {"min_new_tokens": PAGE + 2, "max_new_tokens": PAGE + 2, "do_sample": False}
    placeholders = (getattr(model.config, f"{each}_token_id", None) for each in ("image", "video", "audio"))
    call |= {
        "return_dict_in_generate": True,
        "output_logits": True,
        "suppress_tokens": [0, *filter(None, placeholders)],
    }
    calls, by_token = [], [name for name, each in inputs.items() if each.shape == inputs["input_ids"].shape]
    for turn in range(4):
        calls.append((call, expected := run(model, **call)))
        ids = torch.nn.functional.pad(expected.sequences, (0, 2), value=7 + turn)
        more = (0, ids.shape[1] - call["input_ids"].shape[1])
        call = call | {
            name: torch.nn.functional.pad(call[name], more, value=name == "attention_mask") for name in by_token
        }
        call |= {"input_ids": ids, "min_new_tokens": 3, "max_new_tokens": 3}
    with fd.patched(model), shortest_prefix(PAGE):
        for call, expected in calls:
            assert_same(model, run(model, **call), expected, "prefix cache")
    return fd.last_run(model).cached_tokens


def compare_across_a_fallback(model, results):
    """A criterion adds a hook after a search's third token, so the rest of the call runs eagerly."""
    call = (results.get("beams") or results["greedy"])[0] | {"min_new_tokens": 5, "max_new_tokens": 5}
    lengths, hooks = [], []

    def add_hook(ids, scores):
        lengths.append(ids.shape[1])
        if ids.shape[1] == lengths[0] + 2 and not hooks:
            hooks.append(torch.nn.modules.module.register_module_forward_hook(lambda *args: None))
        return ids[:, 0] < 0

    expected = run(model, **call)
    try:
        with fd.patched(model):
            assert_same(model, run(model, **call, stopping_criteria=[add_hook]), expected, "fallback in mid-call")
    finally:
        for hook in hooks:
            hook.remove()
    assert "After 3 tokens" in str(fd.last_run(model)), fd.last_run(model)


def compare_with_hooks(model, results):
    """One steers the first layer. Whether the step is then replayed or not, the tokens must be stock's."""
    call = results["greedy"][0] | {"min_new_tokens": 4, "max_new_tokens": 4}
    stacks = (each for each in model.get_decoder().modules() if isinstance(each, torch.nn.ModuleList) and len(each))

    def steer(module, args, output):
        (output[0] if isinstance(output, tuple) else output).mul_(0.7)

    with next(stacks, [model.get_input_embeddings()])[0].register_forward_hook(steer):
        expected = run(model, **call)
        with fd.patched(model):
            assert_same(model, run(model, **call), expected, "a hook")


def compare_with_guidance(model, results):
    call = results["greedy"][0] | {"min_new_tokens": 3, "max_new_tokens": 3, "guidance_scale": 2.0}
    try:
        expected = run(model, **call)
    except Exception:  # as for encoder-decoders
        return
    with fd.patched(model):
        assert_same(model, actual := run(model, **call), expected, "guidance")
    assert_close(actual.scores, expected.scores, "guidance")


def outcome(model_type, tokens=PAGE + 4):
    try:
        model, kind, inputs = build(model_type)
        if missing := missing_layers(model_type):
            raise ValueError(f"it has no {', '.join(sorted(missing))}")
        results = stock_results(model, inputs, tokens)
    except Exception as error:
        return {"type": model_type, "forward": "not built", "reasons": [f"{type(error).__name__}: {error}"[:200]]}
    try:
        reasons, in_python = compare(model, results)
        own, plain = None, None if reasons or in_python else why_no_drafts(model, results)
        if not reasons and not in_python:
            compare_with_hooks(model, results)
            compare_with_guidance(model, results)
            compare_across_a_fallback(model, results)
            own = why_its_own_prefill(model, results)
            if "input_ids" in inputs and kind == "images":
                compare_with_each_image_twice(model, inputs)
            if own is None and not model.config.is_encoder_decoder:
                assert compare_with_cached_prefixes(model, inputs) >= PAGE, fd.last_run(model)
    except Exception:
        return {"type": model_type, "kind": kind, "forward": "wrong", "reasons": [traceback.format_exc(limit=-3)]}
    finally:
        fd.unpatch(model)
    forward = "eager" if reasons else "in pieces" if in_python else "replayed"
    return {
        "type": model_type,
        "kind": kind,
        "forward": forward,
        "reasons": reasons,
        "in Python": in_python,
        "no drafts": plain,
        "own prefill": own,
    }


def _listed(types):
    return ", ".join(f"`{each}`" for each in sorted(types))


def tables(outcomes):
    wrong = [each["type"] for each in outcomes if each["forward"] == "wrong"]
    assert not wrong, wrong
    replayed, eager = collections.defaultdict(list), collections.defaultdict(list)
    for each in outcomes:
        if each["forward"] == "replayed":
            replayed[each["kind"]].append(each["type"])
        elif each["forward"] == "eager":
            eager[re.sub(r"`[\w.]+` (?=reads|copies|draws|builds|makes)", "its code ", each["reasons"][0])].append(
                each["type"]
            )
    lines = ["| Replayed, given | Types | `config.model_type` |", "|---|--:|---|"]
    lines += [f"| {kind} | {len(replayed[kind])} | {_listed(replayed[kind])} |" for kind in ("text", "images", "sound")]
    lines += ["", "| Replayed in pieces: `config.model_type` | Runs as Python |", "|---|---|"]
    pieces = sorted((each["type"], each["in Python"]) for each in outcomes if each["forward"] == "in pieces")
    lines += [f"| `{name}` | {_listed(classes)} |" for name, classes in pieces]
    lines += ["", "| Eager, because | `config.model_type` |", "|---|---|"]
    lines += [f"| {reason} | {_listed(types)} |" for reason, types in sorted(eager.items())]
    for field, what in (("own prefill", "the model runs its own prefill"), ("no drafts", "`speculate` drafts nothing")):
        found = collections.defaultdict(list)
        for each in outcomes:
            if each.get(field):
                found[each[field]].append(each["type"])
        lines += ["", f"| Replayed, but {what}, because | `config.model_type` |", "|---|---|"]
        lines += [f"| {reason} | {_listed(types)} |" for reason, types in sorted(found.items())]
    unbuilt = _listed(each["type"] for each in outcomes if each["forward"] == "not built")
    return "\n".join([*lines, "", f"The sweep could make no working tiny model of these: {unbuilt}."])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", default=list(CATALOGUE))
    parser.add_argument("--part", nargs=2, type=int, default=(0, 1))
    parser.add_argument("--tokens", type=int, default=PAGE + 4)
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    if arguments.write:
        before, start, rest = re.split("(<!-- tests/sweep.py writes from here -->\n)", PAGE_OF_MODELS.read_text())
        after = rest[rest.index("\n<!-- to here -->") :]
        PAGE_OF_MODELS.write_text(before + start + tables(list(map(json.loads, sys.stdin))) + after)
        return 0
    if not ON_GPU:
        os.environ.setdefault("HF_FASTDECODE_BACKEND", "torch")
    torch.backends.cudnn.allow_tf32 = False  # with which a picture's features follow the size of its batch
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    first, stride = arguments.part
    found = []
    for model_type in arguments.types[first::stride]:
        found.append(outcome(model_type, arguments.tokens))
        print(json.dumps(found[-1]), flush=True)
    return any(each["forward"] == "wrong" for each in found)


if __name__ == "__main__":
    sys.exit(main())
