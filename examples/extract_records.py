"""Extracts a record from each text into a Pydantic class (`pip install "hf_fastdecode[grammars]" pydantic`)."""

from typing import Literal

import torch
from pydantic import BaseModel, Field
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_fastdecode as fd


class Booking(BaseModel):
    city: str = Field(max_length=20)
    nights: int = Field(ge=1, le=30)
    room: Literal["single", "double"]


NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "We would like a double room in Lisbon for 3 nights.",
    "Please book me 2 nights in Oslo. A single room will do.",
]

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
model = fd.patch(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(device))

# The model does not see the schema, so the prompt must say what is wanted.
chats = [[{"role": "user", "content": f"{text}\n\nGive the city, the nights and the room as JSON."}] for text in TEXTS]
inputs = tokenizer.apply_chat_template(
    chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
).to(device)
output = model.generate(**inputs, json_schema=Booking, tokenizer=tokenizer, max_new_tokens=64)

for answer in tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True):
    print(repr(Booking.model_validate_json(answer)))
print(fd.last_run(model))
