"""Generates over a data set with Ray Data, with one patched model in each worker: `python ray_data.py [WORKERS]`.

Each prompt has its own seed, so its draws do not depend on how Ray splits the data. It needs `pip install "ray[data]"`.
On a cluster, Ray finds the other machines by `RAY_ADDRESS`.
"""

import sys

import ray
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_fastdecode as fd

NAME = "distilbert/distilgpt2"
PROMPTS = ["My favourite food is", "In the year 2100,", "The lighthouse keeper", "Once", "It was a dark night and"]


class Generator:
    def __init__(self):
        self.tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left", pad_token="<|endoftext|>")
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = fd.patch(AutoModelForCausalLM.from_pretrained(NAME).to(device))

    def __call__(self, batch):
        inputs = self.tokenizer(batch["prompt"].tolist(), padding=True, return_tensors="pt").to(self.model.device)
        output = self.model.generate(**inputs, do_sample=True, top_p=0.9, seed=batch["id"].tolist(), max_new_tokens=12)
        return {"id": batch["id"], "text": self.tokenizer.batch_decode(output, skip_special_tokens=True)}


if __name__ == "__main__":
    workers = int(sys.argv[1]) if len(sys.argv) > 1 else 1
    ray.init(include_dashboard=False)
    prompts = ray.data.from_items([{"id": index, "prompt": prompt} for index, prompt in enumerate(PROMPTS)])
    texts = prompts.map_batches(
        Generator,
        batch_size=-(-len(PROMPTS) // workers),  # A real job would take thousands at once.
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_gpus=1 if ray.cluster_resources().get("GPU") else 0,
    )
    for row in sorted(texts.take_all(), key=lambda row: row["id"]):
        print(repr(row["text"]))
