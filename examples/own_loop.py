"""Sampling and beam search in hand-written loops, on `ops` and `FusedBeamScorer`."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_fastdecode as fd

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device).requires_grad_(False)
prompt = tokenizer("The lighthouse keeper", return_tensors="pt").input_ids.to(device)
end, new_tokens, beams = tokenizer.eos_token_id, 10, 3

counts = fd.ops.TokenCounts(slots=1, vocab_size=model.config.vocab_size, device=device)
counts.update(prompt, prompt=True)
ids, finished = prompt, torch.zeros(1, dtype=torch.bool, device=device)
for step in range(new_tokens):
    scores = fd.ops.apply_penalties(model(ids).logits[:, -1], counts, repetition_penalty=1.2, frequency_penalty=0.3)
    tokens, _ = fd.ops.sample(scores, top_p=0.9, seed=0, step=step, finished=finished, end_ids=end)
    counts.update(tokens)
    ids = torch.cat([ids, tokens[:, None]], 1)
    if finished.all():
        break
print("sampled:", repr(tokenizer.decode(ids[0])))

search = fd.FusedBeamScorer(beams).start(batch_size=1, max_new_tokens=new_tokens, eos_token_id=end)
ids = prompt.repeat(beams, 1)
while not search.done:
    tokens, parents = search.step(model(ids).logits[:, -1])
    ids = torch.cat([ids[parents], tokens[:, None]], 1)
for hypothesis in search.hypotheses()[0]:
    print(f"{hypothesis.score:.3f} ({hypothesis.finish_reason}):", repr(tokenizer.decode(hypothesis.tokens)))
