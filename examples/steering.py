"""Records activations with a hook, and steers the model along their difference with pyvene (`pip install pyvene`).

pyvene works by forward hooks too. They run as Python between the pieces of a replayed step.
"""

import pyvene
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_fastdecode as fd

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = fd.patch(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device))
SETTINGS = {"max_new_tokens": 16, "repetition_penalty": 1.3, "pad_token_id": tokenizer.eos_token_id}


def state_after(text):
    """The third block's mean output while the model continues this text."""
    kept = []
    with model.transformer.h[2].register_forward_hook(lambda module, args, output: kept.append(output[0, -1])):
        model.generate(**tokenizer(text, return_tensors="pt").to(device), **SETTINGS)
    return torch.stack(kept).mean(0)


def steered(text, vector):
    where = {"layer": 2, "component": "block_output", "intervention": lambda state, source: state + vector}
    _, output = pyvene.IntervenableModel(where, model).generate(
        tokenizer(text, return_tensors="pt").to(device), **SETTINGS
    )
    return tokenizer.decode(output[0])


direction = state_after("Sushi, noodles and dumplings are") - state_after("Football, tennis and hockey are")
for strength in (-0.7, 0.0, 0.7):
    print(f"{strength:+}: {steered('What I like most is', strength * direction)!r}")
print(fd.last_run(model))
