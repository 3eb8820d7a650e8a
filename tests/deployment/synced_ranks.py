"""For `accelerate launch`. The ranks finish at different steps, and each forward needs them all, as under ZeRO-3."""

import torch
from accelerate import PartialState

import hf_fastdecode as fd
from tests.models import assert_same_output, build, prompts, rows_of, run

state = PartialState(cpu=True)
model = build("llama")
model.register_forward_pre_hook(lambda *_: torch.distributed.all_reduce(torch.zeros(1)))
length = 3 + 4 * state.process_index
inputs = {**rows_of(prompts(), state.process_index), "min_new_tokens": length, "max_new_tokens": length}

for mode in ({}, {"do_sample": True, "top_p": 0.9}, {"num_beams": 2}):
    expected = run(model, **inputs, **mode, synced_gpus=True)
    with fd.patched(model):
        assert_same_output(run(model, **inputs, **mode, synced_gpus=True), expected)
    assert "`synced_gpus` is on" in fd.last_run(model).reasons[0]
print(f"rank {state.process_index} of {state.num_processes} made {expected.shape[1] - 5} tokens\n", end="")
state.destroy_process_group()
