import copy
import gc
import itertools
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode import registry
from hf_fastdecode.generation.call import Options

from .helpers import ON_GPU
from .models import assert_as_stock, assert_same_output, build, prompts, run, tiny

pytestmark = pytest.mark.every_transformers


def is_patched(model):
    """Stock refuses this package's keywords."""
    try:
        run(model, **prompts(1), max_new_tokens=1, presence_penalty=1.0)
    except ValueError as error:
        assert "not used by the model" in str(error)
        return False
    return True


def test_patching_one_model_leaves_another_and_unpatching_restores_the_class():
    a, b, methods = build("llama"), build("llama"), dict(vars(hf.GenerationMixin))
    assert fd.patch(a) is a and fd.patch(a) is a
    assert is_patched(a) and not is_patched(b) and fd.last_run(b) is None
    fd.unpatch(a)
    assert not is_patched(a) and fd.last_run(a).loop == "fused"
    assert dict(vars(hf.GenerationMixin)) == methods


def test_patching_every_model_with_one_opting_out():
    a, methods = build("llama"), dict(vars(hf.GenerationMixin))
    assert fd.patch() is None
    fd.unpatch(a)
    assert not is_patched(a) and is_patched(build("bart"))
    fd.unpatch()
    assert dict(vars(hf.GenerationMixin)) == methods


def test_patched_puts_back_the_state_that_it_found():
    a, b = fd.patch(build("llama"), strict=True), build("llama")
    with pytest.raises(KeyError), fd.patched(b) as inside:
        assert inside is b and is_patched(b)
        raise KeyError
    with fd.patched(a), fd.patched():
        assert is_patched(b)
        run(a, **prompts(1), prompt_lookup_num_tokens=2, do_sample=True)
    assert not is_patched(b)
    with pytest.raises(RuntimeError, match="strict=True"):
        run(a, **prompts(1), prompt_lookup_num_tokens=2, do_sample=True)


def test_copies_and_saved_files_carry_no_trace(tmp_path):
    model = fd.patch(build("llama"))
    run(model, **prompts(), presence_penalty=1.0, temperature=[1.0, 2.0], do_sample=True)
    pickled = pickle.dumps(model)
    model.save_pretrained(tmp_path)
    assert b"fastdecode" not in pickled
    assert all(word not in path.read_bytes() for path in tmp_path.iterdir() for word in (b"fastdecode", b"presence"))
    assert not is_patched(copy.deepcopy(model)) and not is_patched(pickle.loads(pickled))


@pytest.mark.parametrize("mode", [{"do_sample": True}, {"num_beams": 2}], ids=str)
def test_a_deleted_model_is_freed_at_once(mode):
    model = fd.patch(build("llama"))
    gc.disable()
    try:
        run(model, **prompts(), **mode)
        alive = weakref.ref(model)
        del model
        assert alive() is None
    finally:
        gc.enable()


def test_a_peft_model_is_patched_through_its_wrapper():
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(build("llama"), lora)
    assert_as_stock(model, **prompts(), do_sample=True)
    assert is_patched(fd.patch(model)) and fd.last_run(model) is fd.last_run(model.get_base_model())


def test_a_compiled_wrapper_is_patched_through():
    assert is_patched(fd.patch(torch.compile(build("llama"), backend="eager")))


def test_threads_keep_their_own_keywords():
    model = fd.patch(build("llama"))

    def generate(token):
        return model.generate(**prompts(), max_new_tokens=8, logit_bias={token: 99})[:, -8:].unique().tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate, range(4, 12))) == [[token] for token in range(4, 12)]


def test_a_generate_bound_before_patching_still_runs_fused():
    model = build("llama")
    generate, expected = model.generate, run(model, **prompts())
    fd.patch(model)
    assert_same_output(generate(**prompts(), max_new_tokens=6), expected)
    assert fd.last_run(model).loop == "fused"


def test_last_run_prints_readably():
    model = fd.patch(build("llama"))
    assert fd.last_run(model) is None
    run(model, **prompts(), do_sample=True, prefix_allowed_tokens_fn=lambda row, ids: [3])
    lines = [line.split(None, 1) for line in str(fd.last_run(model)).splitlines()]
    assert lines[0][0] == "fast" and lines[1:3] == [["loop:", "fused"], ["backend:", "triton" if ON_GPU else "torch"]]
    assert ["fused:", "TopKLogitsWarper"] in lines and ["unfused:", "PrefixConstrainedLogitsProcessor"] in lines


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("gpt2",), "got a str"), ((torch.nn.ReLU(),), "got a ReLU"), ((None, 1), "`fast_forward`")],
)
def test_bad_arguments_patch_nothing(arguments, message):
    methods = dict(vars(hf.GenerationMixin))
    with pytest.raises(TypeError, match=message):
        fd.patch(*arguments)
    assert dict(vars(hf.GenerationMixin)) == methods


def test_importing_changes_nothing_and_ops_need_no_transformers():
    program = """
import sys, torch
import hf_fastdecode as fd
fd.ops.sample(torch.zeros(1, 4)), fd.FusedBeamScorer(2)
assert not {"transformers", "triton"} & set(sys.modules)
sys.modules["torchao"] = None  # which transformers would import, and which initialises CUDA
from transformers import GenerationMixin
before = dict(vars(GenerationMixin))
for name in fd.__all__:
    getattr(fd, name)
assert dict(vars(GenerationMixin)) == before and not torch.cuda.is_initialized()
assert "hf_fastdecode.kernels.launch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
@pytest.mark.parametrize("scopes", ["mmm", "mam", "ama", "aoa", "oma"])
def test_blocks_may_end_in_any_order(scopes, order):
    """Each block is for the model, for another one, or for all."""
    model, other, methods = tiny("llama"), tiny("gpt2"), dict(vars(hf.GenerationMixin))
    flags = [(False, False), (True, False), (True, True)]
    blocks = [fd.patched({"m": model, "o": other}.get(scope), *each) for scope, each in zip(scopes, flags, strict=True)]
    for block in blocks:
        block.__enter__()
    for count, index in enumerate(order, 1):
        blocks[index].__exit__(None, None, None)
        deciding = max((each for each in order[count:] if scopes[each] != "o"), default=None)
        assert registry.options_of(model) == (None if deciding is None else Options(*flags[deciding]))
    assert not is_patched(model) and dict(vars(hf.GenerationMixin)) == methods


def test_blocks_overlap_in_threads():
    model, methods = tiny("llama"), dict(vars(hf.GenerationMixin))

    def generate(token):
        with fd.patched(model):
            return model.generate(**prompts(), max_new_tokens=3, logit_bias={token: 99})[:, -3:].unique().tolist()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(generate, range(4, 40))) == [[token] for token in range(4, 40)]
    assert dict(vars(hf.GenerationMixin)) == methods


def test_a_call_keeps_its_keywords_when_the_model_is_unpatched_meanwhile():
    model, methods = build("bart"), dict(vars(hf.GenerationMixin))
    model.get_encoder().register_forward_hook(lambda *args: fd.unpatch())
    assert run(fd.patch(model), **prompts(), logit_bias={7: 99})[:, 1:].unique().tolist() == [7]
    assert dict(vars(hf.GenerationMixin)) == methods


def test_unpatching_restores_the_config_s_class():
    before = dict(vars(hf.PretrainedConfig))
    with fd.patched():
        assert dict(vars(hf.PretrainedConfig)) != before or hf.__version__ < "5"
    assert dict(vars(hf.PretrainedConfig)) == before


@pytest.mark.skipif(hf.__version__ < "5", reason="which only warns")
def test_a_generation_setting_on_the_model_s_config_raises_as_in_stock():
    run(model := fd.patch(build("llama")), **prompts())
    model.config.top_k = 3
    with pytest.raises(ValueError, match="modified the pretrained model configuration"):
        run(model, **prompts())


def test_keywords_are_checked_against_the_forward_as_it_is_now(monkeypatch):
    model, forward = fd.patch(build("llama")), hf.LlamaForCausalLM.forward
    with pytest.raises(ValueError, match="not used by the model"):
        run(model, **prompts(), novelty=1)
    monkeypatch.setattr(type(model), "forward", lambda self, novelty=0, **inputs: forward(self, **inputs))
    run(model, input_ids=prompts()["input_ids"], novelty=1, max_new_tokens=1)
