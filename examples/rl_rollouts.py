"""A few steps of policy gradient on a LoRA model. Each prompt has its own seed, so a rollout can be made again."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_fastdecode as fd

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device)
model = fd.patch(get_peft_model(base, LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))).eval()
optimiser = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=2e-3)
inputs = tokenizer(["The weather is", "My dog likes"], return_tensors="pt").to(device)
samples, new_tokens = 4, 8
settings = {"do_sample": True, "top_k": 0, "num_return_sequences": samples, "output_logprobs": True}
lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}

for step in range(3):
    rollouts = model.generate(**inputs, **settings, **lengths, seed=[2 * step, 2 * step + 1])
    actions = rollouts.sequences[:, -new_tokens:]
    rewards = torch.tensor([float(text.count("e")) for text in tokenizer.batch_decode(actions)], device=device)
    advantages = rewards - rewards.view(-1, samples).mean(1).repeat_interleave(samples)

    logits = model(rollouts.sequences[:, :-1]).logits[:, -new_tokens:]
    logprobs = logits.log_softmax(-1).gather(2, actions[:, :, None])[:, :, 0]
    # The rollouts came from the weights as they are now, also after an optimiser step.
    torch.testing.assert_close(logprobs, rollouts.logprobs, atol=1e-2, rtol=0)
    (-advantages[:, None] * logprobs).mean().backward()
    optimiser.step()
    optimiser.zero_grad()
    print(f"step {step}: mean reward {rewards.mean():.2f}")
