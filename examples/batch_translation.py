"""Translates a batch with beam search, and points out each translation's least certain token."""

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import hf_fastdecode as fd

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
model = fd.patch(AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small").to(device))
texts = ["The house by the river is wonderful.", "Where is the station?", "She reads the old entries aloud."]
inputs = tokenizer([f"translate English to German: {text}" for text in texts], padding=True, return_tensors="pt")

output = model.generate(**inputs.to(device), num_beams=4, max_new_tokens=40, output_logprobs=True)
for tokens, logprobs in zip(output.sequences[:, 1:], output.logprobs, strict=True):  # the first id starts the decoder
    doubtful = tokenizer.decode(tokens[logprobs.argmin()])
    print(f"{logprobs.sum():6.2f}  {tokenizer.decode(tokens, skip_special_tokens=True)}  (least certain: {doubtful!r})")
