"""TRL's GRPOTrainer with its defaults, patched beside stock: rollouts, whole steps, memory held, and log-probs."""

import argparse
import functools
import gc
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import tokenizers
import torch
import transformers as hf

from ..commands import positive_int, timed, wait_for
from ..patching import last_run, patch, patched, unpatch
from . import memory
from .report import Row
from .workloads import best_attention, build_model, optional

_SAMPLES, _PROMPT_TOKENS, _COMPARED_TOKENS = 8, 128, 32
_KINDS = ("full", "lora", "qlora")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="qwen3-0.6b", metavar="NAME", help="as in `generate` (%(default)s)")
    parser.add_argument("--kind", nargs="+", choices=_KINDS, default=_KINDS[:2], help="what is trained (full and lora)")
    parser.add_argument("--new-tokens", type=positive_int, default=512, metavar="N", help="at most (%(default)s)")
    parser.add_argument("--no-stock", action="store_true", help="time the patched steps alone")


def _tokenizer(vocab: int) -> Any:
    """Each id is written as its number."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(id): id for id in range(vocab)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1", padding_side="left")


def _trainer(kind: str, prompts: int, steps: int, folder: str, arguments: argparse.Namespace, device: Any) -> Any:
    """TRL loads a model in float32 unless it is told otherwise. One id in 256 ends a row."""
    trl, datasets, peft = map(optional, ("trl", "datasets", "peft"))
    model = build_model(arguments.model, device, "nf4" if kind == "qlora" else None)
    model, vocab = model if kind == "qlora" else model.float(), model.config.vocab_size
    model.generation_config.eos_token_id = list(range(1, vocab, 256))
    ids = torch.randint(2, vocab, (prompts, _PROMPT_TOKENS), generator=torch.Generator().manual_seed(1))
    sizes = {"num_generations": _SAMPLES, "per_device_train_batch_size": _SAMPLES, "max_steps": steps}
    sizes |= {"gradient_accumulation_steps": prompts, "max_completion_length": arguments.new_tokens}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": device.type == "cpu"}
    trainer = trl.GRPOTrainer(
        model=model,
        reward_funcs=lambda completions, **_: [float(text.count("7")) for text in completions],
        args=trl.GRPOConfig(folder, **sizes, **quiet),
        train_dataset=datasets.Dataset.from_dict({"prompt": [" ".join(map(str, row)) for row in ids.tolist()]}),
        processing_class=_tokenizer(vocab),
        peft_config=None if kind == "full" else peft.LoraConfig(r=16, target_modules="all-linear"),
    )
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


class _Clock(hf.TrainerCallback):
    """Times each step and its rollout, and takes the patch off after `patched_steps`."""

    def __init__(self, model: Any, patched_steps: int) -> None:
        self._model, self._patched_steps, self._generate = model, patched_steps, model.generate
        self.rollouts: list[float] = []
        self.steps: list[float] = []
        model.generate = self._timed_generate

    def _timed_generate(self, **kwargs: Any) -> Any:
        self.inputs = kwargs
        output, seconds = timed(lambda: self._generate(**kwargs), self._model.device)
        self.rollouts.append(seconds)
        return output

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        wait_for(self._model.device)
        self._start = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        wait_for(self._model.device)
        self.steps.append(time.perf_counter() - self._start)
        if len(self.steps) == self._patched_steps:
            self.run = last_run(self._model)
            self.held = memory.freed_by(lambda: unpatch(self._model), self._model.device)


def _gap(trainer: Any, inputs: dict[str, Any], new_tokens: int, *, fast_forward: bool) -> float:
    """The mean distance of a rollout's log-probs from those that the trainer works out for it."""
    model, ids, mask = trainer.model, inputs["input_ids"], inputs["attention_mask"]
    settings = {"do_sample": True, "top_k": 0, "min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    with patched(model, fast_forward=fast_forward):
        rollout = model.eval().generate(input_ids=ids, attention_mask=mask, **settings, output_logprobs=True)
    mask = torch.nn.functional.pad(mask, (0, new_tokens), value=1)
    theirs = trainer._get_per_token_logps_and_entropies(model, rollout.sequences, mask, new_tokens, _SAMPLES)[0]
    return (rollout.logprobs - theirs).abs().mean().item()


def _measure(kind: str, prompts: int, arguments: argparse.Namespace, device: torch.device) -> Row:
    """The first step compiles and captures, and is left out. Stock takes one step, the last."""
    gc.collect()
    memory.release(device)
    ours, with_stock = slice(1, 1 + arguments.rounds), not arguments.no_stock
    with tempfile.TemporaryDirectory() as folder, best_attention():
        trainer = _trainer(kind, prompts, ours.stop + with_stock, folder, arguments, device)
        clock = _Clock(patch(trainer.model), ours.stop)
        trainer.add_callback(clock)
        with torch.enable_grad():
            trainer.train()
        rollout, step = (statistics.median(each[ours]) for each in (clock.rollouts, clock.steps))
        stock_rollout, stock_step = (clock.rollouts[-1], clock.steps[-1]) if with_stock else (None, None)
        gap = functools.partial(_gap, trainer, clock.inputs, min(_COMPARED_TOKENS, arguments.new_tokens))
        gaps = gap(fast_forward=False), gap(fast_forward=True)
    return {
        "kind": kind,
        "rows": prompts * _SAMPLES,
        "stock_rollout_s": stock_rollout,
        "our_rollout_s": rollout,
        "speedup": stock_rollout and stock_rollout / rollout,
        "stock_step_s": stock_step,
        "our_step_s": step,
        "held_mib": clock.held,
        "stock_gap_millinats": 1e3 * gaps[0],
        "our_gap_millinats": 1e3 * gaps[1],
        "forward": "replayed" if clock.run and clock.run.shared_cache else "eager",
    }


def cases(arguments: argparse.Namespace, device: torch.device) -> list[Callable[[], Row]]:
    """`--batch` counts prompts."""
    return [
        functools.partial(_measure, kind, prompts, arguments, device)
        for kind in arguments.kind
        for prompts in arguments.batch or [8]
    ]
