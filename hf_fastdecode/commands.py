"""What the demo and the benchmark share: options, the device, and loading a model."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class CommandError(Exception):
    """A failure that one line explains."""


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or above, but is {text!r}")
    return int(text)


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def timed(work: Callable[[], Any], device: torch.device) -> tuple[Any, float]:
    """The result, and the seconds from an idle device to an idle device."""
    wait_for(device)
    start = time.perf_counter()
    result = work()
    wait_for(device)
    return result, time.perf_counter() - start


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def load_model(name: str, device: torch.device) -> tuple[Any, Any]:
    """A text model in float32, and its tokenizer."""
    hf.logging.set_verbosity_error()
    try:
        config = hf.AutoConfig.from_pretrained(name, trust_remote_code=False)
        auto = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
        tokenizer = hf.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        return auto.from_pretrained(name, dtype=torch.float32, trust_remote_code=False).to(device), tokenizer
    except Exception as error:  # the hub, the file system and each model class have their own
        raise CommandError(f"cannot load the model {name!r}: {first_line(error)}") from error
