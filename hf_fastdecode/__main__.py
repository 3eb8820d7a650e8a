"""Generates from a small real model with stock transformers and with the patch, and compares tokens and speed."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

import torch

from .commands import DEFAULT_MODEL, CommandError, best_device, load_model, positive_int, timed
from .patching import last_run, patched

MODES: dict[str, dict[str, Any]] = {
    "Sampling": {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1},
    "Beam search": {"do_sample": False, "num_beams": 4},
}


def _encode(tokenizer: Any, model: Any, prompt: str, new_tokens: int) -> Any:
    if tokenizer.chat_template:
        message = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            message, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    length, room = inputs["input_ids"].shape[1], getattr(model.config, "max_position_embeddings", None)
    if not length:
        raise CommandError("the prompt has no tokens")
    if room and (max(length, new_tokens) if model.config.is_encoder_decoder else length + new_tokens) > room:
        raise CommandError(f"{length} prompt tokens and {new_tokens} new ones exceed the model's {room} positions")
    return inputs.to(model.device)


def _generate(model: Any, inputs: Any, settings: dict[str, Any], new_tokens: int) -> tuple[list[int], float]:
    """The new tokens, and how many came per second once warm."""
    for _ in range(2):
        torch.manual_seed(0)
        output, seconds = timed(lambda: model.generate(**inputs, **settings, max_new_tokens=new_tokens), model.device)
    tokens = output[0, 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1] :].tolist()
    return tokens, len(tokens) / seconds


def _compare(name: str, prompt: str, new_tokens: int) -> bool:
    model, tokenizer = load_model(name, best_device())
    inputs, all_match = _encode(tokenizer, model, prompt, new_tokens), True
    print(f"{name} in float32 on {model.device}\nPrompt: {prompt}")
    for title, settings in MODES.items():
        print(f"\n== {title} ==", flush=True)
        expected, stock_speed = _generate(model, inputs, settings, new_tokens)
        with patched(model):
            tokens, speed = _generate(model, inputs, settings, new_tokens)
        print(tokenizer.decode(tokens, skip_special_tokens=True).strip(), end="\n\n")
        print(f"tokens match: {'yes' if tokens == expected else 'NO'}")
        if tokens != expected:
            all_match = False
            print(f"stock's text: {tokenizer.decode(expected, skip_special_tokens=True).strip()}")
        print(f"stock:        {stock_speed:.1f} tokens/s\npatched:      {speed:.1f} tokens/s\n{last_run(model)}")
    return all_match


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m hf_fastdecode", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, metavar="NAME", help="a Hub name or a folder (%(default)s)")
    parser.add_argument("--prompt", default="Why is the sky blue?", metavar="TEXT", help="(%(default)s)")
    parser.add_argument("--max-new-tokens", default=40, type=positive_int, metavar="N", help="(%(default)s)")
    arguments = parser.parse_args(argv)
    try:
        return 0 if _compare(arguments.model, arguments.prompt, arguments.max_new_tokens) else 1
    except CommandError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
