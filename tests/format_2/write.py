"""Wrote the files beside it, with the package of commit b52d4a8 and transformers 5.17. They must never be rewritten."""

import os
import pickle
from pathlib import Path

import torch
import transformers as hf

import hf_fastdecode as fd

SETTINGS = {
    "do_sample": True,
    "presence_penalty": 0.5,
    "penalty_exempt_ids": [2, 9],
    "dry_multiplier": 0.8,
    "dry_base": 1.5,
    "dry_allowed_length": 1,
    "dry_sequence_breakers": [4],
    "top_n_sigma": 2.0,
    "xtc_probability": 0.5,
    "xtc_threshold": 0.05,
    "patience": 2.0,
    "diversity_rate": 0.1,
    "speculate": True,
    "speculate_tokens": 3,
    "seed": 3,
    "top_logprobs": 2,
    "return_cache": False,
}


def processors():
    return [
        fd.FusedPenaltyLogitsProcessor(
            [1.2, 1.5], 0.5, penalty_exempt_ids=[3], dry_multiplier=[0.8, 2.0], dry_sequence_breakers=[4]
        ),
        fd.FusedSamplingLogitsWarper(0.7, top_k=20, top_n_sigma=[1.0, 2.0], xtc_probability=1.0, xtc_threshold=0.05),
        fd.FusedPenaltyLogitsProcessor(logit_bias=torch.arange(64.0)),
        fd.FastTypicalLogitsWarper(0.5),
        fd.FastEpsilonLogitsWarper(0.02),
        fd.FastEtaLogitsWarper(0.02),
    ]


def scorer():
    return fd.FusedBeamScorer(3, length_penalty=[1.0, 2.0], diversity_rate=0.1, patience=[1.0, 2.0])


def trie():
    return fd.TokenTrie([[5, 6, 2], [5, 7, 2], [8, 2]], start=5)


def counts():
    counts = fd.ops.TokenCounts(2, 64)
    counts.update(torch.tensor([[5, 6, 5], [7, 8, 9]]))
    return counts


def logits(step):
    return torch.randn(6, 64, generator=torch.Generator().manual_seed(step))


def search():
    """After its first step."""
    search = scorer().start(2, max_new_tokens=3, eos_token_id=2)
    search.step(logits(0))
    return search


if __name__ == "__main__":
    os.environ["HF_FASTDECODE_BACKEND"] = "torch"
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "d_model": 8, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    models = [
        hf.T5ForConditionalGeneration(hf.T5Config(**sizes, decoder_start_token_id=0)),
        hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=64, n_embd=8, n_layer=1, n_head=1)),
    ]
    call = {"input_ids": torch.tensor([[5, 6], [7, 8]]), "max_new_tokens": 3, "return_cache": False}
    outputs = [
        fd.patch(model.eval()).generate(**call, output_logprobs=True, top_logprobs=2, num_beams=beams)
        for model in models
        for beams in (1, 2)
    ]
    models[1].generate(**call | {"max_new_tokens": 12}, speculate=True, speculate_tokens=2, presence_penalty=-1.0)
    used = processors()
    for processor in used:
        processor(call["input_ids"], logits(0)[:2])
    stored = {
        "processors": used,
        "scorer": scorer(),
        "trie": trie(),
        "counts": counts(),
        "search": search(),
        "outputs": outputs,
        "fields": [{name: value.tolist() for name, value in each.items()} for each in outputs],
        "run": fd.last_run(models[1]),
        "run's fields": dict(vars(fd.last_run(models[1]))),
    }
    Path(__file__).with_name("objects.pickle").write_bytes(pickle.dumps(stored))
    hf.GenerationConfig(**SETTINGS).save_pretrained(Path(__file__).parent)
