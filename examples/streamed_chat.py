"""Streams a chat reply, with presence and frequency penalties and a stop string."""

from threading import Thread

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextIteratorStreamer

import hf_fastdecode as fd

name, device = "HuggingFaceTB/SmolLM2-135M-Instruct", "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(name)
model = fd.patch(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device))
chat = [{"role": "user", "content": "Give me a numbered list of ten fruits."}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")

streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True, timeout=120)
settings = {"do_sample": True, "temperature": 0.5, "seed": 0, "presence_penalty": 0.3, "frequency_penalty": 0.2}
ends = {"stop_strings": ["4."], "tokenizer": tokenizer, "max_new_tokens": 40}
worker = Thread(target=model.generate, kwargs={**inputs.to(device), **settings, **ends, "streamer": streamer})
worker.start()
for text in streamer:
    print(text, end="", flush=True)
worker.join()
print(f"\n\n{fd.last_run(model)}")
