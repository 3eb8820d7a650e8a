"""Splits prompts across processes: `accelerate launch --multi_gpu --num_processes 2 split_prompts.py`.

Each prompt has its own seed, so the texts are the same for any number of processes. With no GPU they use the CPU.
"""

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_fastdecode as fd

state = PartialState(cpu=not torch.cuda.is_available())
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", padding_side="left", pad_token="<|endoftext|>")
model = fd.patch(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(state.device))
prompts = ["My favourite food is", "In the year 2100,", "The lighthouse keeper", "Once", "It was a dark night and"]

with state.split_between_processes(list(enumerate(prompts))) as share:
    texts = []
    if share:
        seeds, mine = zip(*share, strict=True)
        inputs = tokenizer(list(mine), padding=True, return_tensors="pt").to(state.device)
        output = model.generate(**inputs, do_sample=True, top_p=0.9, seed=seeds, max_new_tokens=12)
        texts = tokenizer.batch_decode(output, skip_special_tokens=True)

for text in gather_object(texts):
    state.print(repr(text))
state.destroy_process_group()
