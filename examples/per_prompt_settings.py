"""Each prompt of a batch gets its own temperature, penalties and seed, and log-probs come back with the tokens."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_fastdecode as fd

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", padding_side="left", pad_token="<|endoftext|>")
model = fd.patch(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device))
inputs = tokenizer(["My favourite food is", "In the year 2100,"], padding=True, return_tensors="pt").to(device)

output = model.generate(
    **inputs,
    do_sample=True,
    temperature=[0, 0.9],  # 0 makes the first prompt greedy
    frequency_penalty=[0.5, 0.0],
    seed=[1, 2],
    output_logprobs=True,
    max_new_tokens=[16, 8],
    return_cache=False,  # so that a row that has ended leaves the batch
)
for sequence, logprobs in zip(output.sequences, output.logprobs, strict=True):
    print(f"{logprobs.sum():7.2f}  {tokenizer.decode(sequence, skip_special_tokens=True)!r}")
