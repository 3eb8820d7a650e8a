"""One line makes generate() run the fused kernels. The same seed gives the same text as before."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_fastdecode as fd

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device)
inputs = tokenizer("The lighthouse keeper", return_tensors="pt").to(device)
settings = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1, "max_new_tokens": 20}

torch.manual_seed(0)
stock = model.generate(**inputs, **settings)

fd.patch(model)
torch.manual_seed(0)
fused = model.generate(**inputs, **settings)

assert torch.equal(fused, stock)
print(tokenizer.decode(fused[0]))
print(fd.last_run(model))
