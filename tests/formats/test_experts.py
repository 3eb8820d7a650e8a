"""Experts that transformers expands on loading are packed again, and are stock's to all else."""

import copy
import pickle
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode.hf import experts_api
from hf_fastdecode.model.formats.repacking import Repacked

from ..forward.helpers import MODES, steps
from ..models import prompts, run
from .checkpoints import (
    SCHEMES,
    by_compressed_tensors,
    by_fine_grained_fp8,
    expanded,
    in_mxfp4,
    is_packed,
    load,
    with_experts,
)
from .helpers import assert_as, assert_near

pytestmark = pytest.mark.every_transformers


def gpt_oss(dtype=torch.float32):
    """Two copies, as they load without the Hub's kernels."""
    folder = in_mxfp4(with_experts("gpt_oss"))
    with mock.patch("transformers.quantizers.quantizer_mxfp4.is_kernels_available", lambda: False):
        return [load(folder, dtype=dtype).to(dtype) for _ in range(2)]


def of_compressed_tensors(scheme, kind="qwen3_moe", dtype=torch.bfloat16):
    folder = by_compressed_tensors(with_experts(kind, dtype), *SCHEMES[scheme])
    return expanded(folder, rounds_inputs=False), load(folder)


def of_fine_grained_fp8(dtype=torch.float32):
    """As on a card without FP8."""
    folder, config = by_fine_grained_fp8(with_experts()), hf.FineGrainedFP8Config(dequantize=True)
    return [load(folder, quantization_config=config, dtype=dtype) for _ in range(2)]


def repacked(model):
    return [each for each in model.parameters() if type(each) is Repacked]


MODELS = {
    "w4a16": lambda: of_compressed_tensors("w4a16", dtype=torch.float32),
    "w8a16 in mixtral's names": lambda: of_compressed_tensors("w8a16", "mixtral", torch.float32),
    "fine-grained fp8": of_fine_grained_fp8,
    "mxfp4": gpt_oss,
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", MODELS)
def test_float32_gives_stock_s_tokens(name, mode):
    stock, model = MODELS[name]()
    assert_as(stock, model, **MODES[mode])
    assert len(repacked(model)) == 4 and "expanded" not in str(fd.last_run(model))


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("name", ["w4a16", "fp8", "mxfp4"])
def test_half_precision_takes_the_moe_kernels(step_of, name, rows):
    stock, model = gpt_oss(torch.bfloat16) if name == "mxfp4" else of_compressed_tensors(name)
    for each in (*stock.modules(), *model.modules()):
        each.top_k = 4  # Rounding would choose other experts.
    launches, ops = step_of(
        model, call=lambda model: assert_near(stock, model, 0.4 if name == "fp8" else 0.2, prompts(rows))
    )
    assert launches.count("project_experts") == 4 and "hf_fastdecode::dequantise" not in ops
    assert len(repacked(model)) == 4


def test_the_model_s_own_forward_in_a_call_keeps_them_packed():
    stock, model = MODELS["w4a16"]()
    assert_as(stock, model, is_fast=False, use_cache=False)
    assert len(repacked(model)) == 4 and is_packed(model)


USES = {
    "a forward": lambda model: model(**prompts()).logits,
    "its state": lambda model: model.state_dict(),
    "a copy": lambda model: copy.deepcopy(model).state_dict(),
    "a pickle": lambda model: pickle.loads(pickle.dumps(dict(model.named_parameters()))),
    "a cast": lambda model: model.half().state_dict(),
    "gradients": lambda model: torch.autograd.grad(model(**prompts()).logits.sum(), list(model.parameters())),
}


@pytest.mark.parametrize("use", USES)
def test_any_other_use_finds_stock_s_parameters(use):
    stock, model = gpt_oss()
    held = list(model.parameters())
    with torch.inference_mode():
        assert_as(stock, model)
    assert repacked(model) and model.num_parameters() == stock.num_parameters() and repacked(model)
    torch.testing.assert_close(USES[use](model), USES[use](stock), rtol=1e-5, atol=1e-5)
    assert not repacked(model) and all(ours is theirs for ours, theirs in zip(held, model.parameters(), strict=True))
    assert [(type(x), x.requires_grad, vars(x)) for x in held] == [
        (type(x), x.requires_grad, vars(x)) for x in stock.parameters()
    ]


def test_an_optimiser_step_reaches_later_calls():
    models = gpt_oss()
    optimisers = [torch.optim.SGD(each.parameters(), 0.1) for each in models]
    first = assert_as(*models).scores[1]
    for model, optimiser in zip(models, optimisers, strict=True):
        model(**prompts()).logits.square().mean().backward()
        optimiser.step()
    assert not torch.equal(assert_as(*models).scores[1], first) and not repacked(models[1])


def test_a_callback_that_writes_to_them_is_seen():
    stock, model = gpt_oss()
    models = [stock, model]

    def double(ids, scores):
        if ids.shape[1] == 6:
            models.pop().model.layers[0].mlp.experts.down_proj.data *= 2
        return scores

    assert_as(stock, model, is_fast=False, logits_processor=[double], **steps(5))
    assert len(repacked(model)) == 3


def test_edited_weights_stay_as_they_are_and_say_so():
    models = gpt_oss()
    for each in models:
        each.model.layers[1].mlp.experts.down_proj.data[3, 5, 7] += 1
    assert_as(*models)
    assert len(repacked(models[1])) == 3 and "not exactly the checkpoint's" in str(fd.last_run(models[1]))


def test_weights_with_a_view_elsewhere_stay_as_they_are():
    stock, model = gpt_oss()
    state = model.state_dict()
    assert_as(stock, model)
    assert not repacked(model) and "other tensors refer to them" in str(fd.last_run(model))
    assert (
        state["model.layers.0.mlp.experts.down_proj"].data_ptr()
        == model.model.layers[0].mlp.experts.down_proj.data_ptr()
    )


def test_explain_training_and_fast_forward_false_pack_nothing():
    model = gpt_oss()[0]
    fd.explain(model)
    run(fd.patch(model, fast_forward=False), **prompts())
    run(fd.patch(model.train()), **prompts())
    assert not repacked(model)


def test_a_checkpoint_that_is_gone(tmp_path):
    stock, model = gpt_oss()
    model.name_or_path = str(tmp_path / "moved")
    assert_as(stock, model)
    assert not repacked(model)


@pytest.mark.parametrize("first", [True, False], ids=["before a call", "after one"])
def test_lora_on_the_experts_parameters(first):
    peft, models = pytest.importorskip("peft"), gpt_oss()
    if not first:
        assert_as(*models)
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    stock, model = (torch.manual_seed(0) and peft.get_peft_model(each, copy.deepcopy(config)).eval() for each in models)
    assert_as(stock, model, is_fast=False)


def test_their_memory_is_freed():
    model = fd.patch(gpt_oss()[0])
    storage = torch.multiprocessing.reductions.StorageWeakRef(
        model.model.layers[0].mlp.experts.down_proj.untyped_storage()
    )
    run(model, **prompts())
    assert storage.expired()


@pytest.mark.parametrize("first", [True, False], ids=["before a call", "after one"])
def test_an_implementation_of_the_user_s_runs(first, monkeypatch):
    models, table = gpt_oss(), experts_api.experts_table()
    if not first:
        assert_as(*models)
    monkeypatch.setitem(table._global_mapping, "doubled", lambda *args: 2 * table["batched_mm"](*args))
    for each in models:
        each.config._experts_implementation = "doubled"
    assert_as(*models, is_fast=False)
    assert not repacked(models[1])


@pytest.mark.slow
@pytest.mark.parametrize("first", [True, False], ids=["before a call", "after one"])
def test_torch_compile(first):
    stock, model = gpt_oss()
    if not first:
        assert_as(stock, model)
    model.forward = torch.compile(model.forward, backend="eager")
    assert_as(stock, model, is_fast=False)
    assert not repacked(model)


def test_files_that_have_changed_since_loading():
    stock, model = MODELS["w4a16"]()
    tensors = safetensors.torch.load_file(path := Path(model.name_or_path, "model.safetensors"))
    tensors[name] = tensors[name := "model.layers.0.mlp.experts.1.down_proj.weight_packed"][:32]
    safetensors.torch.save_file(tensors, other := path.with_name("other"))
    other.replace(path)
    assert_as(stock, model)
    assert len(repacked(model)) == 3 and "reading them gave RuntimeError" in str(fd.last_run(model))
