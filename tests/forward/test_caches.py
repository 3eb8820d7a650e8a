"""What a call returns is the caller's, and its cache is an ordinary one."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf
from torch.utils._pytree import tree_leaves

import hf_fastdecode as fd
from hf_fastdecode.cache.kv_cache import PAGE

from ..helpers import DEVICE
from ..models import prompts, run
from .helpers import CACHE, DETAILS, MODES, assert_alike, assert_fast, compare, fresh, run_stock, small, steps

pytestmark = pytest.mark.every_transformers
CALL = steps(12) | DETAILS | {"output_logits": True}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["gemma3", "bart"])
def test_a_later_call_overwrites_nothing(name, mode):
    model = fd.patch(small(name))
    first = run(model, **prompts(), **CALL, **MODES[mode])
    run(model, 1, **prompts(2, 9), **CALL, **MODES[mode])
    assert_fast(model)
    assert_alike(first, run_stock(model, **prompts(), **CALL, **MODES[mode]))


def test_a_returned_cache_is_compact_until_it_is_used():
    model = fd.patch(small("gemma3"))
    cache = run(model, **prompts(), **CALL, num_beams=4)[CACHE]
    unread = list(list.__iter__(cache.layers))
    assert len(cache) == 2 and not any("keys" in vars(layer) for layer in unread)
    assert cache.layers[1].keys.shape == (8, 2, 16, 16)
    assert "keys" not in vars(unread[0]) and cache.get_seq_length() == 16


USES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda cache: pickle.loads(pickle.dumps(cache)),
    "crop": lambda cache: cache.crop(-3) or cache,
    "reorder": lambda cache: cache.reorder_cache(torch.tensor([5, 0, 0, 1, 2, 3])) or cache,
    "select": lambda cache: cache.batch_select_indices([4, 1]) or cache,
    "iterate": lambda cache: type(cache)(list(cache)),
    "reset": lambda cache: cache.reset() or cache,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", ["llama", "bart"])
def test_a_returned_cache_does_what_stock_s_does(name, use):
    model = fd.patch(small(name))
    ours, stock = (USES[use](call(model, **prompts(), **CALL, num_beams=3)[CACHE]) for call in (run, run_stock))
    assert_fast(model)
    assert_alike(ours, stock)
    assert b"hf_fastdecode" not in pickle.dumps(ours)


WAYS_TO_THE_LAYERS = {
    "index": lambda layers: [layers[0], layers[-1]],
    "slice": lambda layers: layers[:],
    "list": list,
    "unpacking": lambda layers: [*layers],
    "reversed": lambda layers: list(reversed(layers)),
    "pop": lambda layers: [layers.pop(), layers.pop(0)],
    "copy": lambda layers: layers.copy(),
    "shallow copy": copy.copy,
    "sum": lambda layers: layers + list(),  # noqa: C408
    "sum from the right": lambda layers: list() + layers,  # noqa: C408
    "repeat": lambda layers: 1 * layers,
    "moved about": lambda layers: layers.reverse() or layers[:1],
}


@pytest.mark.parametrize("way", WAYS_TO_THE_LAYERS)
def test_every_layer_that_can_be_reached_is_stock_s(way):
    model = fd.patch(small("gemma3"))
    ours, stock = (call(model, **prompts(), **CALL, num_beams=2)[CACHE].layers for call in (run, run_stock))
    assert_fast(model)
    assert isinstance(ours, list)
    for layer, expected in zip(WAYS_TO_THE_LAYERS[way](ours), WAYS_TO_THE_LAYERS[way](stock), strict=True):
        assert type(layer) is type(expected) and vars(layer).keys() == vars(expected).keys()
        assert_alike(layer.values[:2], expected.values[:2])  # the rows without padding
        del layer.keys
        assert not hasattr(layer, "keys")


def test_an_output_flattens_for_export():
    from transformers.integrations.executorch import register_dynamic_cache_export_support

    model, nodes = fd.patch(small("gemma3")), torch.utils._pytree.SUPPORTED_NODES
    outputs = [call(model, **prompts(), **CALL, num_beams=2) for call in (run, run_stock)]
    assert_fast(model)
    known = hf.DynamicCache in nodes
    register_dynamic_cache_export_support()
    try:
        ours, stock = map(tree_leaves, outputs)
    finally:
        if not known:
            torch.utils._pytree._deregister_pytree_node(hf.DynamicCache)
            torch.fx._pytree._deregister_pytree_flatten_spec(hf.DynamicCache)
    assert all(isinstance(each, torch.Tensor) for each in ours)
    assert_alike(ours, stock)


def test_threads_copy_one_returned_cache():
    model, start = fd.patch(small("bart")), threading.Barrier(4)
    expected = run_stock(model, **prompts(), **steps(3), **DETAILS, num_beams=2)[CACHE]

    def copied(cache):
        start.wait()
        return copy.deepcopy(cache)

    with ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            cache = run(model, **prompts(), **steps(3), **DETAILS, num_beams=2)[CACHE]
            for each in pool.map(copied, [cache] * 4):
                assert_alike(each, expected)
    assert_fast(model)


@pytest.mark.gpu
def test_a_returned_cache_is_first_read_on_a_stream_that_lags():
    model, lagging = fd.patch(small("llama")), torch.cuda.Stream()
    expected = run_stock(model, **prompts(), **CALL, num_beams=3)[CACHE]
    cache = run(model, **prompts(), **CALL, num_beams=3)[CACHE]
    assert_fast(model)
    torch.cuda.synchronize()
    with torch.cuda.stream(lagging):
        torch.cuda._sleep(5 * 10**8)
        keys = [layer.keys.clone() for layer in cache.layers]
    litter = [torch.full((2**size,), torch.nan, device=DEVICE) for size in range(7, 17) for _ in range(64)]
    torch.cuda.synchronize()
    assert_alike(keys, [layer.keys for layer in expected.layers])
    assert litter[0].isnan().all()


def test_a_cache_that_is_first_read_in_inference_mode_holds_ordinary_tensors():
    cache = run(fd.patch(small("llama")), **prompts(), **CALL)[CACHE]
    with torch.inference_mode():
        assert not cache.layers[0].keys.is_inference()


@pytest.mark.parametrize("then", [run, run_stock])
@pytest.mark.parametrize("name", ["llama", "gemma3", "t5"])
def test_a_returned_cache_continues(name, then):
    model, inputs = fd.patch(small(name)), prompts()

    def in_two_calls(first, second):
        output = first(model, **inputs, **CALL)
        if model.config.is_encoder_decoder:
            more = inputs | {"decoder_input_ids": output.sequences}
            more["decoder_attention_mask"] = torch.ones_like(output.sequences)
        else:
            mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 12), value=1)
            more = {"input_ids": output.sequences, "attention_mask": mask}
        return second(model, **more, **CALL, **{CACHE: output[CACHE]})

    assert_alike(in_two_calls(run, then), in_two_calls(run_stock, run_stock))
    assert_fast(model)


@pytest.mark.parametrize("filled", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_passed_cache_is_filled_in_place(name, mode, filled):
    model, inputs, caches = fd.patch(small(name)), prompts(2, 12), []
    for call in (run, run_stock):
        caches.append(cache := hf.DynamicCache())
        if filled:
            model(**{key: value[:, :10] for key, value in inputs.items()}, **{CACHE: cache})
            cache.batch_repeat_interleave({"greedy": 1, "samples": 2, "beams": 3}[mode])
        layers, held = cache.layers, list(cache.layers)
        assert call(model, **inputs, **CALL, **MODES[mode], **{CACHE: cache})[CACHE] is cache
        assert cache.layers is layers and layers[: len(held)] == held
    assert_fast(model)
    assert_alike(*caches)


def test_a_call_of_one_token_returns_every_row():
    model = small("bart")
    compare(model, "", **prompts(), **steps(1), **DETAILS, num_beams=3)
    assert fd.last_run(model).shared_cache and not fd.last_run(model).cuda_graph
    assert "ended with its first token" in fd.last_run(model).reasons[0]


def test_the_model_and_its_config_are_untouched():
    model, registered = small("llama"), list(hf.AttentionInterface())
    before = pickle.dumps(model.config), [sorted(vars(each)) for each in model.modules()]
    expected, seen = model(**prompts()).logits, []

    def call_the_model(input_ids, scores):
        seen.append(torch.equal(model(**prompts()).logits, expected))
        return scores

    compare(model, **prompts(), **steps(3), logits_processor=[call_the_model])
    assert seen == [True] * 6
    assert (pickle.dumps(model.config), [sorted(vars(each)) for each in model.modules()]) == before
    assert list(hf.AttentionInterface()) == registered


def test_a_patched_assistant_crops_and_continues_its_cache():
    model, assistant = small("llama"), small("qwen3")
    expected = run(model, **prompts(1), **steps(12), assistant_model=assistant)
    assert_alike(run(model, **prompts(1), **steps(12), assistant_model=fd.patch(assistant)), expected)
    assert fd.last_run(assistant).shared_cache


@pytest.mark.parametrize("window", [2, PAGE + 1, PAGE + 2])
def test_a_window_keeps_its_oldest_positions_at_the_edge_of_a_page(window):
    """The call ends on an end id just as pages are freed, so the step that ran ahead must be taken back."""
    ending = {"min_new_tokens": 2 * PAGE, "max_new_tokens": 99, "sequence_bias": [[[2], 99.0]]}
    model = fresh("mistral", layers=1, sliding_window=window)
    for call in (ending, steps(2 * PAGE + 2)):
        compare(model, **prompts(1), **call, **DETAILS)
