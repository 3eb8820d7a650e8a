"""Draft heads. A wrong head would only have its drafts rejected, so their logits are compared too."""

import concurrent.futures
import copy
import itertools
import json

import pytest
import safetensors.torch
import torch
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode.engine.sampling_group import SamplingGroup
from hf_fastdecode.runner import prefill
from hf_fastdecode.runner.heads import HeadRunner
from hf_fastdecode.runner.model_runner import ModelRunner

from .. import architectures
from ..engine.helpers import ending_often, ragged
from ..engine.test_random_calls import scheduled
from ..forward.helpers import CACHE, assert_alike, fresh, run_stock, small, steps, with_lora
from ..helpers import DEVICE, ON_GPU, random_state
from ..models import prompts, run, tokenizer
from .heads import MTP, WITH_HEADS, assistant_for, eagle_for, expected_logits, with_head, write_with_mtp
from .helpers import assert_speculated, knowing

pytestmark = pytest.mark.every_transformers
ONE_OF_EACH = ["llama with EAGLE", "qwen3_5_text with MTP", "gemma4_text with an assistant"]


def draft(model, head, *, checks=True, ours=None, **call):
    """Most drafts are made right. Compares the output with stock's, and then the head's logits for some drafts."""
    expected, state = run_stock(model, **call), random_state()
    sequences = getattr(expected, "sequences", expected)
    with knowing(sequences, 5, heads=True) as drafted:
        actual = run(fd.patch(model), **call | {"speculate": head, "speculate_tokens": 3} | (ours or {}))
    assert_alike(actual, expected, 99)
    assert torch.equal(random_state(), state)
    used, start = assert_speculated(model), call["input_ids"].shape[1]
    assert used.accepted
    ends = torch.isin(sequences[:, start:], torch.tensor(call.get("eos_token_id", [-1]), device=DEVICE)).cumsum(1) == 0
    drafted = [each for each in drafted if len(each[2]) < start + ends[each[0]].sum()]
    for row, length, ids, logits in drafted[:: len(drafted) // 13 + 1] if checks else ():
        padding = int((call["attention_mask"][row * len(call["input_ids"]) // len(sequences)] == 0).sum())
        theirs = expected_logits(model, head, ids[padding:], length - padding)
        torch.testing.assert_close(logits, theirs, rtol=2e-3, atol=5e-3)
    return used


@pytest.mark.parametrize("name", WITH_HEADS)
def test_draft_logits_are_the_head_s_own(backend, launches, name):
    call = ragged([3, 12]) | steps(7 if backend == "triton" and not ON_GPU else 40) | {"do_sample": True}
    assert draft(*with_head(name), **call).drafter == WITH_HEADS[name]
    assert ("attend" in launches) == (backend == "triton")


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_they_stay_so_across_chunks_and_samples_and_while_rows_leave(monkeypatch, name):
    monkeypatch.setattr(prefill, "MOST_TOKENS", 16)
    call = ragged([33, 1, 32, 7]) | ending_often(6) | {"do_sample": True, "num_return_sequences": 2}
    draft(*with_head(name), **call, max_new_tokens=40, top_k=0)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_they_stay_so_for_rows_that_start_late_or_again(name):
    with scheduled(4096, 9):
        used = draft(*with_head(name), **ragged([20, 31, 5, 17, 30, 9]), **steps(50))
    assert any("queued" in each for each in used.reasons)


@pytest.mark.parametrize("name", ["llama with EAGLE", "gemma4_text with an assistant"])
def test_they_stay_so_when_more_rows_run_than_the_first_graph_holds(monkeypatch, name):
    sizes, own = [], HeadRunner.draft
    monkeypatch.setattr(
        HeadRunner, "draft", lambda self, kv, *a, **kw: sizes.append(len(kv)) or own(self, kv, *a, **kw)
    )
    call = ragged([150] * 5 + [2] * 14) | ending_often(9) | {"do_sample": True, "top_k": 0, "max_new_tokens": 12}
    with scheduled(4096, 32):
        draft(*with_head(name), **call)
    assert 1 < sizes[1] <= 8 < max(sizes)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_they_stay_so_after_steps_with_no_drafts(monkeypatch, name):
    choices = iter([3, 0, 0, 1, 7, 0, 0, 0, 2])
    monkeypatch.setattr("hf_fastdecode.engine.draft_length.DraftLength.choose", lambda *args: (next(choices, 3), None))
    draft(*with_head(name), **ragged([4, 9]), **steps(30), ours={"speculate_tokens": None})


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_they_stay_so_while_the_ids_outgrow_their_room(monkeypatch, name):
    built, build = [], SamplingGroup._build
    monkeypatch.setattr("hf_fastdecode.engine.sampling_group.ROOM", 4)
    monkeypatch.setattr(SamplingGroup, "_build", lambda *args: built.append(build(*args)))
    draft(*with_head(name), **ragged([4, 9]), **steps(40), do_sample=True)
    assert len(built) > 2


def test_they_stay_so_where_rows_have_their_own_numbers(monkeypatch):
    monkeypatch.setattr("hf_fastdecode.engine.draft_length.DraftLength.choose", lambda self, rows, *_: (3, rows % 4))
    draft(*with_head("qwen3_5_text with MTP"), **ragged([4, 9, 2, 5]), **steps(20), ours={"speculate_tokens": None})


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_the_prefix_cache_holds_a_head_s_keys_and_the_last_features(name):
    (model, head), call = with_head(name), ragged([270]) | steps(70)
    model = copy.deepcopy(model)
    assert [draft(model, head, **call, checks=each).cached_tokens for each in (False, False, True)] == [0, 0, 270]
    ids = run(model, **call, speculate=head)
    later = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    assert draft(model, head, **later, **steps(9), checks=False).cached_tokens == 320
    assert_alike(run(model, **later), run_stock(model, **later))  # whose pages have no layer for a head


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_passed_cache_continues(name):
    model, head = with_head(name)
    first = run_stock(model, **prompts(), **steps(12), return_dict_in_generate=True)
    mask = torch.nn.functional.pad(prompts()["attention_mask"], (0, 12), value=1)
    call = {"input_ids": first.sequences, "attention_mask": mask, **steps(40)}
    caches = [copy.deepcopy(first[CACHE]) for _ in range(2)]
    expected = run_stock(model, **call, **{CACHE: caches[0]})
    with knowing(expected, 5, heads=True):
        assert_alike(run(fd.patch(model), **call, **{CACHE: caches[1]}, speculate=head), expected)
    assert_alike(caches[1], caches[0])
    assert fd.last_run(model).accepted > 20


@pytest.mark.parametrize(("model_type", "make"), [("qwen3_5", eagle_for), ("gemma4", assistant_for)])
def test_images(model_type, make):
    model, _, inputs = architectures.build(model_type)
    draft(model, make(model), **inputs, **steps(12), checks=False)


def test_qwen_s_layer_is_found_beside_a_vision_tower(tmp_path):
    model = write_with_mtp("qwen3_5_moe", tmp_path).from_pretrained(tmp_path).to(DEVICE)
    assert draft(model, True, **architectures.build("qwen3_5_moe")[2], **steps(12), checks=False).drafter == MTP


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_threads(name):
    model, head = with_head(name)
    calls = [ragged([3 + each, 9], seed=each) | steps(20) for each in range(3)]
    expected = [run_stock(model, **each) for each in calls]
    fd.patch(model)

    def work(call):
        return model.generate(**call, speculate=head, speculate_tokens=2), fd.last_run(model).drafter

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        outputs, names = zip(*pool.map(work, calls), strict=True)
    assert_alike(list(outputs), expected)
    assert set(names) == {WITH_HEADS[name]}


def test_adapters_and_autocast():
    model = with_lora(fresh("llama"))
    head, call = eagle_for(model).half(), prompts() | steps(12)
    assert_alike(run(fd.patch(model), **call, speculate=head, speculate_tokens=3), run_stock(model, **call))
    with torch.autocast(DEVICE.type, torch.bfloat16):
        run(model, **call, speculate=head, speculate_tokens=3)
    assert assert_speculated(model).drafted


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_second_call_captures_nothing_and_explain_names_the_head(captures, name):
    (model, head), call = with_head(name), prompts() | steps(20) | {"do_sample": True}
    first, count = run(fd.patch(model), **call, speculate=head), len(captures)
    assert torch.equal(run(model, **call, speculate=head), first) and len(captures) == count
    assert fd.explain(model, **call, speculate=head).drafter == WITH_HEADS[name]


@pytest.mark.parametrize("rows", [1, 2])
def test_stock_s_keywords_move(rows):
    for name, keywords in (("glm4_moe with MTP", {"use_mtp": True}), ("gemma4_text with an assistant", None)):
        (model, head), call = with_head(name), prompts(rows) | steps(9)
        assert_alike(run(fd.patch(model), **call, **keywords or {"assistant_model": head}), run_stock(model, **call))
        assert assert_speculated(model).drafter == WITH_HEADS[name]


def test_stock_s_other_calls_stay_its_own():
    model, _ = with_head("glm4_moe with MTP")
    call = prompts(1) | {"use_mtp": True, "do_sample": True}
    assert_alike(run(fd.patch(model), **call), run_stock(model, **call))
    assert fd.last_run(model).loop == "stock"
    run(model, **prompts(), prompt_lookup_num_tokens=3)
    assert fd.last_run(model).drafter == "n-grams"
    with pytest.raises(ValueError, match="num_mtp_layers"):
        run(fd.patch(small("llama")), **prompts(1), use_mtp=True)


def test_a_checkpoint_whose_layer_is_incomplete_drafts_n_grams_and_says_so(tmp_path):
    cls = write_with_mtp("qwen3_5_text", tmp_path)
    weights = safetensors.torch.load_file(file := tmp_path / "model.safetensors")
    safetensors.torch.save_file({key: each.clone() for key, each in weights.items() if key != "mtp.fc.weight"}, file)
    model = cls.from_pretrained(tmp_path).to(DEVICE)
    assert_alike(run(fd.patch(model), **prompts(), speculate=True), run_stock(model, **prompts()))
    assert (used := fd.last_run(model)).drafter == "n-grams" and "has no `mtp.fc.weight`" in str(used)


def test_a_layer_in_fp8_is_dequantised(tmp_path):
    cls, logits = write_with_mtp("deepseek_v3", tmp_path), []
    weights = safetensors.torch.load_file(file := tmp_path / "model.safetensors")
    own = [key for key, each in weights.items() if ".layers.2." in key and key.endswith("proj.weight")]
    codes = {key: (weights[key] * 4).to(torch.float8_e4m3fn) for key in own}
    scales = {f"{key}_scale_inv": torch.full((1, 1), 0.25) for key in own}
    weights = {key: each.clone() for key, each in weights.items()}
    for stored in ({key: each.float() / 4 for key, each in codes.items()}, codes | scales):
        safetensors.torch.save_file(weights | stored, file)
        model = cls.from_pretrained(tmp_path).to(DEVICE)
        with knowing(run(model, **prompts()), heads=True) as drafted:
            run(fd.patch(model), **prompts(), speculate=True)
        logits.append([each[3] for each in drafted])
    assert logits[0] and fd.last_run(model).drafter == MTP
    assert_alike(*logits)


def test_a_head_with_a_hook_does_not_draft():
    model = small("llama")
    (head := eagle_for(model)).register_forward_hook(lambda *args: None)
    assert_alike(run(fd.patch(model), **prompts(), speculate=head), run_stock(model, **prompts()))
    assert "the draft head cannot be replayed: it has hooks" in str(fd.last_run(model))


def test_stock_s_keyword_for_an_eagle_head_points_to_ours():
    with pytest.raises(TypeError, match="Pass it as `speculate`"):
        run(fd.patch(small("llama")), **prompts(), assistant_model=eagle_for(small("llama")))


def test_a_model_whose_decoder_holds_another():
    model = architectures.build("llama4_text")[0]
    draft(model, eagle_for(model), **prompts(1), **steps(12))


def test_an_assistant_reads_a_cache_that_has_no_windows():
    model, head = with_head("gemma4_text with an assistant")
    call, expected = prompts(1, 20) | steps(12), run_stock(model, **prompts(1, 20), **steps(12))
    with knowing(expected, 5, heads=True) as drafted:
        assert_alike(run(fd.patch(model), **call, **{CACHE: hf.DynamicCache()}, speculate=head), expected)
    _, length, ids, logits = next(each for each in drafted if each[1] > 21)
    torch.testing.assert_close(logits, expected_logits(model, head, ids, length), rtol=2e-3, atol=5e-3)


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize("seen", ["tokens", "cache", "stop strings"])
@pytest.mark.parametrize("failing", ["prefill", "verify"])
def test_a_call_goes_on_after_waiting_for_memory(monkeypatch, name, seen, failing):
    """Its rows then stand at different steps."""
    (model, head), calls, own = with_head(name), itertools.count(), getattr(ModelRunner, failing)
    call = prompts() | steps(30) | {"return_dict_in_generate": seen == "cache"}
    if seen == "stop strings":
        call |= {"stop_strings": "never", "tokenizer": tokenizer(), "eos_token_id": None}

    def once(*args, **kwargs):
        if next(calls) == 4 * (failing == "verify"):
            raise torch.OutOfMemoryError("once")
        return own(*args, **kwargs)

    expected, waits = run_stock(model, **call), []
    known = getattr(expected, "sequences", expected).clone()
    known[1] = 3
    monkeypatch.setattr(ModelRunner, failing, once)
    monkeypatch.setattr("hf_fastdecode.engine.memory.wait", lambda attempt: not waits.append(None))
    with knowing(known, heads=True):
        assert_alike(run(fd.patch(model), **call, speculate=head, speculate_tokens=3), expected)
    assert assert_speculated(model).accepted and len(waits) == 1


def gemma():
    return with_head("gemma4_text with an assistant")[0]


MISFITS = {
    "hidden states of size 64, and the model's have 32": lambda: (small("llama"), eagle_for(small("qwen3"))),
    "it has 900 ids, and the model 64": lambda: (small("llama"), eagle_for(small("llama"), vocab_size=900)),
    r"layers \[2, 1, -1\], and the model's decoder has 2": lambda: (
        small("llama"),
        eagle_for(small("llama"), eagle_aux_hidden_state_layer_ids=None),
    ),
    "embeddings of size 16": lambda: (small("llama"), eagle_for(small("llama"), hidden_size=16, target_hidden_size=32)),
    "the model has an encoder": lambda: (small("bart"), eagle_for(small("llama"))),
    "a Gemma 4 model, and this is a LlamaForCausalLM": lambda: (small("llama"), assistant_for(gemma())),
    r"sliding_attention reads keys of \(heads, size\) \(1, 8\)": lambda: (gemma(), assistant_for(gemma(), head_dim=8)),
    "not one vector for each token": lambda: (model := architectures.build("gemma3n_text")[0], eagle_for(model)),
    "Eagle3Head.from_pretrained": lambda: (small("llama"), fresh("llama", draft_vocab_size=9)),
}


@pytest.mark.parametrize("message", MISFITS)
def test_a_head_that_does_not_fit_raises_before_the_first_forward(monkeypatch, message):
    model, head = MISFITS[message]()
    monkeypatch.setattr("hf_fastdecode.engine.sharing.generate", lambda call: pytest.fail("the call began"))
    with pytest.raises(ValueError, match=f"`speculate` needs .*{message}"):
        run(fd.patch(model), **prompts(), speculate=head)


def as_published(head, folder, layout):
    head.save_pretrained(folder)
    weights, config = safetensors.torch.load_file(file := folder / "model.safetensors"), folder / "config.json"
    weights, settings = {key: each.clone() for key, each in weights.items()}, json.loads(config.read_text())
    file.unlink()
    assert weights["t2d"].nonzero()[:, 0].tolist() == [index + each for index, each in enumerate(weights["d2t"])]
    taps = {"eagle_aux_hidden_state_layer_ids": settings.pop("eagle_aux_hidden_state_layer_ids")}
    if layout == "EAGLE":
        rope = {"rope_theta": settings.pop("rope_parameters")["rope_theta"], "rope_scaling": None}
        torch.save(weights, folder / "pytorch_model.bin")
        return config.write_text(json.dumps(settings | rope | taps | {"architectures": ["LlamaForCausalLM"]}))
    if layout == "SpecForge":
        settings["eagle_config"] = {name: [each - 1 for each in ids] for name, ids in taps.items()}
    else:
        weights = {key.replace("midlayer", "layers.0"): each for key, each in weights.items()}
        weights["embed_tokens.weight"] = small("llama").get_input_embeddings().weight.detach().cpu()
        settings = {"transformer_layer_config": settings, "norm_before_residual": True} | taps
    safetensors.torch.save_file(weights, file)
    config.write_text(json.dumps(settings))


@pytest.mark.parametrize("layout", ["EAGLE", "SpecForge", "Speculators"])
def test_eagle_s_layouts_load(tmp_path, layout):
    model = small("llama")
    as_published(own := eagle_for(model, rope_theta=500.0), tmp_path, layout)
    head = fd.Eagle3Head.from_pretrained(tmp_path).to(DEVICE)
    assert head.taps(2) == (0, 1) and torch.equal(head.ids, own.ids) and torch.equal(head.fc.weight, own.fc.weight)
    assert head.config.rope_parameters["rope_theta"] == 500
    assert head.midlayer.norm_before_residual == (layout == "Speculators")
    draft(model, head, **prompts(), **steps(12))


def test_other_checkpoints_are_refused(tmp_path):
    small("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no EAGLE-3 head: its layer has no `hidden_norm`"):
        fd.Eagle3Head.from_pretrained(tmp_path)
    (head := eagle_for(small("llama"))).fc_norm = torch.nn.RMSNorm(32)
    head.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"(?s)no EAGLE-3 head of a known kind.*fc_norm"):
        fd.Eagle3Head.from_pretrained(tmp_path)
