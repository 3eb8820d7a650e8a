"""Edits a function with n-gram drafts. Most of the answer stands in the prompt, so most drafts are kept."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_fastdecode as fd

name, device = "HuggingFaceTB/SmolLM2-135M-Instruct", "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(name)
model = fd.patch(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device))
code = (
    "def mean(values):\n    total = 0\n    for value in values:\n        total += value\n    return total / len(values)"
)
chat = [{"role": "user", "content": f"Rename `mean` to `average`.\n\n```python\n{code}\n```"}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")

output = model.generate(**inputs.to(device), speculate=True, max_new_tokens=40)
print(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
print(f"\n{fd.last_run(model)}")
