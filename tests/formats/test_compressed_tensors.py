"""Checkpoints of compressed-tensors stay packed through `generate()`, and are stock's in every other way."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import safetensors.torch
import torch
import transformers as hf
from torch.multiprocessing.reductions import StorageWeakRef

import hf_fastdecode as fd
from hf_fastdecode.model.formats import keeping, weights
from hf_fastdecode.ops.device_profile import profile_of

from ..forward.helpers import LLAMA_S_LAYER, MODES, assert_eager, assert_stepwise, fresh, steps, with_lora
from ..helpers import DEVICE, ON_GPU, assert_same_bits
from ..models import in_the_stock_loop, prompts, run
from ..speculation.heads import eagle_for
from ..speculation.helpers import knowing
from .checkpoints import HALF, SCHEMES, by_compressed_tensors, compressed, expanded, is_packed, load, wide
from .helpers import assert_as, assert_near, our_weights, traces_of

pytestmark = pytest.mark.every_transformers
ct, compressors = (pytest.importorskip(f"compressed_tensors.{each}") for each in ("quantization", "compressors"))
W4A16 = SCHEMES["w4a16"][0]


def both(folder, **options):
    """Stock's, with exact inputs, and ours."""
    return expanded(folder, rounds_inputs=False, **options), load(folder, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_our_weights_are_the_library_s(scheme, dtype):
    stock, model = both(compressed(scheme, dtype))
    ours = our_weights(model, dtype)
    assert len(ours) == 7
    for name, weight in ours.items():
        assert_same_bits(weight, stock.get_submodule(name).weight.data)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_float32_gives_stock_s_tokens_and_leaves_the_model_as_it_was(scheme):
    stock, model = both(compressed(scheme))
    before = traces_of(model)
    assert_as(stock, model, do_sample=True)
    assert is_packed(model) and traces_of(model) == before


@pytest.mark.parametrize("scheme", ["w4a16, asymmetric", "w8a16", "fp8", "fp8 by block"])
def test_half_precision_keeps_a_layer_s_seven_launches(step_of, scheme):
    stock, model = expanded(folder := compressed(scheme, HALF)), load(folder)
    tolerance = 0.3 if "fp8" in scheme else 0.15 if ON_GPU else 0.02
    launches, ops = step_of(model, call=lambda model: assert_near(stock, model, tolerance))
    rounds = "fp8" in scheme and profile_of(DEVICE).has_fp8
    assert launches.count("round_rows") == 4 * rounds and "hf_fastdecode::dequantise" not in ops
    assert [each for each in launches if each != "round_rows"][:8] == [*LLAMA_S_LAYER, "normalise"]


@pytest.mark.parametrize("scheme", ["w4a16", "fp8"])
def test_a_long_prefill_dequantises_no_layer(kernels, launches, scheme):
    stock, model = expanded(folder := compressed(scheme, HALF)), fd.patch(load(folder), prefix_cache=False)
    run(model, **prompts(), **steps(2))
    launches.clear()
    assert_near(stock, model, 0.3, prompts(3, 60))
    assert "project_gated" in launches and "expand" not in launches


def test_reordered_groups():
    try:
        ct.QuantizationArgs(**W4A16, actorder="group")
    except ValueError:
        pytest.skip("this release of compressed-tensors no longer reads reordered groups")
    stock, model = both(by_compressed_tensors(wide(), W4A16 | {"actorder": "group", "symmetric": False}))
    assert model.model.layers[0].mlp.down_proj.weight_g_idx.diff().min() < 0
    for name, weight in our_weights(model, torch.float32).items():
        assert_same_bits(weight, stock.get_submodule(name).weight.data)
    assert_as(stock, model)
    assert is_packed(model)


CALLS = {
    "beams": MODES["beams"],
    "hidden states": {"output_hidden_states": True},
    "speculation": {"prompt_lookup_num_tokens": 2, "return_dict_in_generate": False},
    "guidance": {"guidance_scale": 1.5},
    "no cache": {"use_cache": False},
    "a static cache": {"cache_implementation": "static", "disable_compile": True, "return_dict_in_generate": False},
}


@pytest.mark.parametrize("call", CALLS)
def test_every_route_keeps_the_weights_packed(call):
    stock, model = both(compressed("w4a16"))
    assert_as(stock, model, is_fast=call not in ("no cache", "a static cache"), **prompts(1), **CALLS[call])
    assert is_packed(model)


def test_the_stock_loop_keeps_them_packed():
    stock, model = both(compressed("w4a16"))
    assert_as(stock, in_the_stock_loop(model), is_fast=False)
    assert is_packed(model) and fd.last_run(model).loop == "stock"


@pytest.mark.parametrize("name", ["model.layers.0", "model.layers.0.mlp.down_proj"])
def test_hooks_see_what_they_see_in_stock(name):
    models = both(compressed("w4a16"))
    for each in models:
        each.get_submodule(name).register_forward_hook(lambda module, args, output: output * 1.5)
    assert_as(*models, is_fast=False)
    assert_stepwise(models[1], "")
    assert is_packed(models[1])


def test_explain_and_warm_up_do_not_expand():
    model = load(compressed("w4a16"))
    assert fd.explain(model).cuda_graph and is_packed(model)
    fd.warm_up(fd.patch(model), **prompts(), max_new_tokens=2)
    assert is_packed(model)


def test_a_head_drafts_for_a_packed_model():
    stock, model = both(compressed("w4a16"))
    head, call = eagle_for(stock, eagle_aux_hidden_state_layer_ids=[0]), prompts() | steps(9)
    with knowing(expected := run(stock, **call), 4, heads=True):
        assert torch.equal(run(fd.patch(model), **call, speculate=head), expected)
    assert fd.last_run(model).accepted and is_packed(model)


def test_a_packed_draft_model():
    stock, draft = both(compressed("w4a16"))
    output = run(model := fd.patch(wide()), **prompts(), speculate=draft)
    assert fd.last_run(model).drafted and is_packed(draft)
    assert output.tolist() == run(wide(), **prompts()).tolist() != run(stock, **prompts()).tolist()


@pytest.mark.parametrize("scheme", ["w4a16", "fp8"])
def test_a_later_forward_is_stock_s_and_later_calls_are_still_replayed(scheme):
    exact, model = both(compressed(scheme))
    assert_as(exact, model)
    assert_same_bits(model(**prompts()).logits, load(compressed(scheme))(**prompts()).logits)
    before = traces_of(model)
    assert_as(exact, model)
    assert not is_packed(model) and traces_of(model) == before


def test_unpatch_and_fast_forward_false_are_stock_s():
    expected = run(load(compressed("fp8")), **prompts())
    for change in (fd.unpatch, lambda model: fd.patch(model, fast_forward=False)):
        run(model := fd.patch(load(compressed("fp8"))), **prompts())
        change(model)
        assert run(model, **prompts()).tolist() == expected.tolist() and not is_packed(model)


@pytest.mark.parametrize("scheme", ["w4a16", "fp8 weights"])
def test_saved_files_and_copies_carry_no_trace(tmp_path, scheme):
    stock, model = both(compressed(scheme))
    assert_as(stock, model)
    assert_as(stock, copy.deepcopy(model))
    for name, each in {"ours": model, "stock": load(compressed(scheme))}.items():
        each.save_pretrained(tmp_path / name)
    torch.testing.assert_close(
        *(safetensors.torch.load_file(tmp_path / x / "model.safetensors") for x in ("ours", "stock")), rtol=0, atol=0
    )
    assert (tmp_path / "ours" / "config.json").read_text() == (tmp_path / "stock" / "config.json").read_text()


def test_an_error_leaves_the_model_as_it_was():
    model = fd.patch(load(compressed("w4a16")))
    before = traces_of(model)
    with pytest.raises(ZeroDivisionError):
        run(model, **prompts(), logits_processor=[lambda ids, scores: 1 / 0])
    assert traces_of(model) == before and not keeping._kept


def test_threads_share_a_packed_model():
    stock, model = both(compressed("w4a16"))
    calls, before = [prompts(1, length) | steps(length) for length in range(3, 9)], traces_of(fd.patch(model))
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(lambda call: model.generate(**call).tolist(), calls))
    assert outputs == [stock.generate(**call).tolist() for call in calls] and traces_of(model) == before


def test_a_forward_in_another_thread_leaves_the_model_packed_under_a_call():
    (stock, model), logits = both(compressed("w4a16")), []

    def score(ids, scores):
        if ids.shape[1] == 6 and not logits:
            (thread := threading.Thread(target=lambda: logits.append(model(**prompts()).logits))).start()
            thread.join()
        return scores

    assert_as(stock, model, logits_processor=[score], **steps(5))
    torch.testing.assert_close(logits[0], stock(**prompts()).logits)
    assert is_packed(model)


def test_later_forwards_in_two_threads_expand_it_once():
    stock, model = both(compressed("w4a16"))
    assert_as(stock, model)
    compressor, calls = model.hf_quantizer.compressor, []

    def expand(model, own=compressor.decompress_model):
        calls.append(pool.submit(lambda: model(**prompts()).logits) if not calls else None)
        assert not wait(calls[:1], timeout=0.2).done
        own(model)

    compressor.decompress_model = expand
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(model(**prompts()).logits, stock(**prompts()).logits)
        assert_same_bits(calls[0].result(), stock(**prompts()).logits)
    assert len(calls) == 1


PARTS = {
    "its decoder": lambda model: model.model(**prompts())[0],
    "its `forward`, as PEFT calls it": lambda model: model.forward(**prompts()).logits,
    "a copy's decoder": lambda model: copy.deepcopy(model).model(**prompts())[0],
}


@pytest.mark.parametrize("part", PARTS)
def test_a_later_forward_of_a_part_is_stock_s(part):
    stock, model = load(compressed("fp8")), load(compressed("fp8"))
    with fd.patched(model):
        run(model, **prompts()), run(stock, **prompts())
    with torch.inference_mode():
        assert_same_bits(PARTS[part](model), PARTS[part](stock))
    assert is_packed(model) == ("copy" in part)
    model(**prompts()).logits.sum().backward()
    assert not any(each._forward_pre_hooks for each in model.modules())


def test_a_copy_that_a_callback_makes():
    (stock, model), copies = both(compressed("w4a16")), []
    run(
        fd.patch(model),
        **prompts(),
        logits_processor=[lambda ids, scores: copies.append(copy.deepcopy(model)) or scores],
    )
    assert_as(stock, copies[0])
    torch.testing.assert_close(copies[1](**prompts()).logits, stock(**prompts()).logits)
    assert is_packed(model)


def test_a_cast_of_the_codes_between_calls_is_stock_s():
    stock, model = both(compressed("fp8 weights"))
    assert_as(stock, model)
    assert_as(stock, model.to(DEVICE, torch.float32))
    assert not is_packed(model)


def test_a_cast_of_the_codes_before_any_call_is_stock_s():
    stock, model = both(compressed("fp8 weights"))
    assert_as(stock, model.to(DEVICE, torch.float32), is_fast=False)
    assert_eager(model, "its tensors are not those of its scheme")


def test_scales_are_read_live_and_guarded(graphs):
    (stock, model), name = both(compressed("w4a16")), "model.layers.0.mlp.up_proj"
    assert_as(stock, model)
    captures, ours, theirs = len(graphs), model.get_submodule(name), stock.get_submodule(name)
    ours.weight_scale.data *= 2
    theirs.weight.data *= 2
    assert_as(stock, model)
    assert len(graphs) == captures

    def halve(ids, scores):
        if ids.shape[1] == 6 and is_ours.pop():
            ours.weight_scale.data = ours.weight_scale.data / 2
        elif ids.shape[1] == 6:
            theirs.weight.data /= 2
        return scores

    is_ours = [False, True]
    assert_as(stock, model, is_fast=False, logits_processor=[halve], **steps(5))
    assert "changed the model" in fd.last_run(model).reasons[0]


def test_a_write_to_a_packed_weight_raises():
    model = fd.patch(load(compressed("fp8")))
    weight = lambda: model.model.layers[0].mlp.up_proj.weight  # noqa: E731
    with pytest.raises(RuntimeError, match="packed weight cannot be written"):
        run(model, **prompts(), logits_processor=[lambda ids, scores: weight().data.zero_()])


def test_a_model_that_reads_its_layers_weights():
    """T5 casts its activations to the dtype of a layer's `weight`."""
    folder = by_compressed_tensors(fresh("t5", layers=1), *SCHEMES["fp8 weights"])
    stock, model = both(folder, auto=hf.AutoModelForSeq2SeqLM)
    assert_as(stock, model)
    assert is_packed(model)


@pytest.mark.parametrize("scheme", ["w8a16", "fp8 weights"])
def test_mla_s_expansion(scheme):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "kv_lora_rank": 32, "q_lora_rank": 32, "v_head_dim": 16}
    sizes |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = hf.DeepseekV3Config(vocab_size=64, num_hidden_layers=1, initializer_range=0.3, pad_token_id=0, **sizes)
    assert_as(*both(by_compressed_tensors(hf.DeepseekV3ForCausalLM(config), *SCHEMES[scheme])))


def test_lora_is_fused(step_of):
    """PEFT wraps only layers that have a `weight`, which W4A16's lack."""
    pytest.importorskip("peft")
    stock, model = (with_lora(each) for each in both(compressed("fp8 weights")))
    stock.load_state_dict({name: each for name, each in model.state_dict().items() if "lora" in name}, strict=False)
    launches, ops = step_of(model, call=lambda model: assert_as(stock, model, **prompts(1)))
    assert launches.count("project_gated") == 1 and "aten::linear" not in ops and is_packed(model)


def test_a_large_layer_is_dequantised_in_slices(monkeypatch):
    monkeypatch.setattr(weights, "_SLICE", 1)
    assert_as(*both(compressed("w4a16, asymmetric")), is_fast=False, use_cache=False)


UNKNOWN = {
    "rounds its inputs to 8-bit ints": ({"strategy": "channel"}, {"strategy": "token", "dynamic": True}),
    "its weights are 2-bit ints": (W4A16 | {"num_bits": 2},),
    "a scale for every 8 inputs": (W4A16 | {"group_size": 8},),
    "a quantised Embedding": (SCHEMES["fp8"][0], None, r"embed_tokens\.weight", ["Embedding"]),
}


@pytest.mark.parametrize("why", UNKNOWN)
def test_an_unknown_variant_is_stock_s_and_is_named(why):
    folder = by_compressed_tensors(wide(), *UNKNOWN[why])
    model = load(folder)
    assert why in str(fd.explain(model))
    assert_as(load(folder), model, is_fast=False)
    assert_eager(model, why)
    assert_as(load(folder), model, is_fast=False, logits_processor=[lambda ids, scores: scores])


def test_a_release_that_packs_otherwise_is_noticed(monkeypatch):
    compressor = compressors.BaseCompressor.get_value_from_registry("pack-quantized")
    own, folder = compressor.decompress, compressed("w4a16")
    monkeypatch.setattr(compressor, "decompress", lambda *args: own(*args) | {"weight": own(*args)["weight"].flip(1)})
    monkeypatch.setattr(keeping, "_compared", set())
    assert_as(load(folder), model := load(folder), is_fast=False)
    assert_eager(model, "the library gives its weights other values")


def test_a_replaced_forward_is_not_skipped():
    models = [load(compressed("w4a16")) for _ in range(2)]
    for layer in (each.model.layers[0].mlp.up_proj for each in models):
        layer.forward = (lambda self, inputs, own=layer.forward: 2 * own(inputs)).__get__(layer)
    assert_as(*models, is_fast=False)
    assert_eager(models[1], "its `forward` has been replaced")


@pytest.mark.slow
@pytest.mark.parametrize("by_stock", [False, True], ids=["by the user", "for a static cache"])
def test_a_compiled_forward_runs_as_in_stock(by_stock):
    stock, model = load(compressed("w4a16")), load(compressed("w4a16"))
    config = hf.CompileConfig(backend="eager", mode=None)
    config._compile_all_devices = True
    call = {"cache_implementation": "static", "compile_config": config} if by_stock else {}
    if not by_stock:
        model.model.layers[0].mlp.compile(backend="eager")
    assert_as(stock, model, is_fast=False, return_dict_in_generate=False, **call)
    assert not is_packed(model)


def test_a_model_that_was_dequantised_on_loading():
    config = hf.CompressedTensorsConfig(dequantize=True)
    assert_as(expanded(compressed("w4a16")), load(compressed("w4a16"), quantization_config=config))


def test_nothing_keeps_a_model_or_its_packed_weights_alive():
    run(model := fd.patch(load(compressed("w4a16"))), **prompts())
    memory = StorageWeakRef(model.model.layers[0].mlp.up_proj.weight_packed.untyped_storage())
    model(**prompts())
    gc.collect()
    assert memory.expired() or not ON_GPU  # where the stand-in for a graph holds its tensors
    run(model, **prompts())
    layer = weakref.ref(model.model.layers[0].mlp.up_proj)
    del model
    gc.collect()
    assert layer() is None
