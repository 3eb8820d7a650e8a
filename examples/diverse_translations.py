"""Diverse beam search with a length normalisation of one's own."""

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import hf_fastdecode as fd


class GnmtScorer(fd.FusedBeamScorer):
    def length_divisor(self, lengths):
        return ((5 + lengths) / 6) ** 0.6


device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
model = fd.patch(AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small").to(device))
inputs = tokenizer("translate English to French: I would like a cup of coffee.", return_tensors="pt").to(device)

scorer = GnmtScorer(6, num_beam_groups=3, diversity_penalty=1.0)
sequences = model.generate(**inputs, beam_scorer=scorer, num_return_sequences=4, max_new_tokens=30)
print("\n".join(tokenizer.batch_decode(sequences, skip_special_tokens=True)))
