"""The processors need no patch: they work in `logits_processor=` on any model."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_fastdecode as fd

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device)
inputs = tokenizer("The lighthouse keeper", return_tensors="pt").to(device)
prompt_length = inputs.input_ids.shape[1]

no_new_lines = {tokenizer.encode(text)[0]: float("-inf") for text in ("\n", "\n\n")}
penalties = fd.FusedPenaltyLogitsProcessor(frequency_penalty=0.5, logit_bias=no_new_lines, count_from=prompt_length)
warper = fd.FusedSamplingLogitsWarper(temperature=0.8, top_p=0.9)

# `generate_kwargs` also switches off stock's own warpers, such as the default top-k of 50.
torch.manual_seed(0)
output = model.generate(**inputs, do_sample=True, max_new_tokens=24, **fd.generate_kwargs(penalties, warper))
print(tokenizer.decode(output[0]))
