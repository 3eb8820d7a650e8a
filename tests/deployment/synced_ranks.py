"""For `accelerate launch`. FSDP2 shards the weights, so each forward needs both ranks, and one of them ends early."""

import torch
from accelerate import PartialState
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

import hf_fastdecode as fd
from tests.models import assert_same_output, build, prompts, rows_of, run

state = PartialState(cpu=True)
model, mesh, forwards = build("llama", layers=2), init_device_mesh("cpu", (state.num_processes,)), []
for module in (*model.model.layers, model):
    fully_shard(module, mesh=mesh)
with fd.patched(model):  # FSDP keeps the method that it finds, and the wrapper steps aside for an unpatched model.
    register_fsdp_forward_method(model, "generate")
model.lm_head.register_forward_hook(lambda *_: forwards.append(None))
length = 3 + 4 * state.process_index
inputs = {**rows_of(prompts(), state.process_index), "min_new_tokens": length, "max_new_tokens": length}

for mode in ({}, {"do_sample": True, "top_p": 0.9}, {"num_beams": 2}):
    expected = run(model, **inputs, **mode, synced_gpus=True)
    for patched_ranks in ((0, 1), (0,), (1,)):  # The others run stock's loop.
        forwards.clear()
        if state.process_index in patched_ranks:
            fd.patch(model, strict=True)
        assert_same_output(run(model, **inputs, **mode, synced_gpus=True), expected)
        assert len(forwards) == 7
        fd.unpatch(model)
    assert fd.last_run(model).loop == "fused"
with fd.patched(model, strict=True):  # a keyword that only the fused loop has
    assert torch.equal(*(run(model, seed, **inputs, do_sample=True, seed=5, synced_gpus=True) for seed in (1, 2)))
print(f"rank {state.process_index} of {state.num_processes} made {expected.shape[1] - 5} tokens\n", end="")
state.destroy_process_group()
