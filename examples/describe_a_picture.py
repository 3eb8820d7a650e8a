"""A vision-language model: `python describe_a_picture.py [FILE]`.

It needs Pillow, and on transformers 5.17 torchvision.
"""

import sys

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

import hf_fastdecode as fd

NAME, DEVICE = "HuggingFaceTB/SmolVLM-256M-Instruct", "cuda" if torch.cuda.is_available() else "cpu"
processor = AutoProcessor.from_pretrained(NAME, do_image_splitting=False)
model = AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.float32).to(DEVICE)

if len(sys.argv) > 1:
    picture = Image.open(sys.argv[1])
else:
    picture = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(picture).ellipse((48, 48, 208, 208), fill="red")

content = [{"type": "image"}, {"type": "text", "text": "Describe the picture."}]
prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
inputs = processor(text=prompt, images=[picture], return_tensors="pt").to(DEVICE)

stock = model.generate(**inputs, max_new_tokens=16)
ours = fd.patch(model).generate(**inputs, max_new_tokens=16)
assert torch.equal(ours, stock)
print(processor.decode(ours[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
print(fd.last_run(model))
