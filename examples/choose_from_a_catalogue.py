"""Beam search that can only answer with one of a list of names."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_fastdecode as fd

name, device = "distilbert/distilgpt2", "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(name)
model = fd.patch(AutoModelForCausalLM.from_pretrained(name).to(device))
inputs = tokenizer("The Eiffel Tower stands in", return_tensors="pt").to(device)

start, end = inputs.input_ids.shape[1], tokenizer.eos_token_id
cities = [" Paris.", " New York.", " New Delhi.", " Rio de Janeiro.", " Rome."]
trie = fd.TokenTrie([[*ids, end] for ids in tokenizer(cities).input_ids], start=start)
search = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0, "max_new_tokens": 6, "pad_token_id": end}
sequences = model.generate(**inputs, **search, prefix_allowed_tokens_fn=trie)
print(*tokenizer.batch_decode(sequences[:, start:], skip_special_tokens=True), sep="\n")
