"""GRPO on a 4-bit model with LoRA, rewarding short answers. It needs trl, peft and bitsandbytes, and no server.

Usage: python grpo_with_qlora.py [MODEL]
"""

import sys
import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import BitsAndBytesConfig
from trl import GRPOConfig, GRPOTrainer

import hf_fastdecode as fd

questions = ["Is the sea salty?", "How many legs has a cat?"]
sizes = {"max_steps": 2, "num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 8}
on_gpu = torch.cuda.is_available()
dtype = torch.bfloat16 if on_gpu else torch.float32

with tempfile.TemporaryDirectory() as folder:
    trainer = GRPOTrainer(
        model=sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct",
        reward_funcs=lambda completions, **_: [-float(len(each[0]["content"])) for each in completions],
        args=GRPOConfig(folder, **sizes, bf16=on_gpu, use_cpu=not on_gpu, model_init_kwargs={"dtype": dtype}),
        train_dataset=Dataset.from_dict({"prompt": [[{"role": "user", "content": each}] for each in questions]}),
        quantization_config=BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        ),
        peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    fd.patch(trainer.model)
    trainer.train()
print(fd.last_run(trainer.model))
