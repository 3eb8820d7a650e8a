"""Wrote the files beside it, with the package of commit d80bb61 and transformers 5.17. They must never be rewritten."""

import pickle
from pathlib import Path

import torch
import transformers as hf

import hf_fastdecode as fd

SETTINGS = {
    "do_sample": True,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.25,
    "penalize_prompt": True,
    "repetition_penalty": 1.5,
    "prompt_ignore_length": 2,
    "logit_bias": {"7": 2.0},
    "seed": 3,
    "output_logprobs": "processed",
}


def processors():
    return [
        fd.FusedPenaltyLogitsProcessor([1.2, 1.5], 0.5, 0.1, logit_bias={3: -1.0}, min_length=9, eos_token_id=2),
        fd.FusedSamplingLogitsWarper(0.7, top_k=20, top_p=[0.9, 0.5]),
        fd.FastRepetitionPenaltyLogitsProcessor(1.3),
        fd.FastNoRepeatNGramLogitsProcessor(2),
        fd.FastTemperatureLogitsWarper(0.5),
        fd.FastTopKLogitsWarper(5),
        fd.FastTopPLogitsWarper(0.8),
        fd.FastMinPLogitsWarper(0.1),
    ]


def scorer():
    return fd.FusedBeamScorer(4, length_penalty=[1.0, 2.0], num_beam_groups=2, diversity_penalty=0.5)


if __name__ == "__main__":
    torch.manual_seed(0)
    model = fd.patch(hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=64, n_embd=8, n_layer=1, n_head=1)).eval())
    call = {"input_ids": torch.tensor([[5, 6], [7, 8]]), "max_new_tokens": 3, "use_cache": False}
    outputs = [model.generate(**call, output_logprobs=True, num_beams=beams) for beams in (1, 2)]
    stored = {
        "processors": processors(),
        "scorer": scorer(),
        "outputs": outputs,
        "logprobs": [each.logprobs.tolist() for each in outputs],
        "run": fd.last_run(model),
    }
    Path(__file__).with_name("objects.pickle").write_bytes(pickle.dumps(stored))
    hf.GenerationConfig(**SETTINGS).save_pretrained(Path(__file__).parent)
