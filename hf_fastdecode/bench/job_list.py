"""The jobs: calls as people make them, on real architectures with random weights."""

import collections
import contextlib
import functools
import math
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as hf

from ..commands import CommandError, first_line
from ..ops.trie import TokenTrie
from ..processors import rowwise
from .workloads import CHAT, optional

PAD = 1
Keywords = dict[str, Any]


class Props:
    """What a job is made of: its model, and real tokenizers, each a Hub name or a folder."""

    def __init__(self, model: Any, tokenizer: str, whisper: str) -> None:
        self.model, self._tokenizer, self._whisper = model, tokenizer, whisper
        self._generator = torch.Generator().manual_seed(100)

    def tokenizer(self) -> Any:
        return _load(hf.AutoTokenizer, self._tokenizer)

    def whisper(self) -> tuple[Any, Any]:
        return _load(hf.AutoProcessor, self._whisper), _load(hf.GenerationConfig, self._whisper)

    def prompts(self, rows: int, length: int, lengths: torch.Tensor | None = None) -> Keywords:
        """Padded on the left to `length`, if they have `lengths`."""
        ids = torch.randint(10, 30000, (rows, length), generator=torch.Generator().manual_seed(1))
        real = torch.ones_like(ids) if lengths is None else (torch.arange(length, 0, -1) <= lengths[:, None]).long()
        device = self.model.device
        return {"input_ids": ids.where(real == 1, PAD).to(device), "attention_mask": real.to(device)}

    def fresh(self, rows: int, length: int) -> torch.Tensor:
        """Ids that no earlier call has had."""
        return torch.randint(10, 30000, (rows, length), generator=self._generator).to(self.model.device)

    def ask(self, ids: torch.Tensor, **settings: Any) -> Any:
        return self.model.generate(ids, attention_mask=torch.ones_like(ids), **settings)


def _load(auto: Any, name: str) -> Any:
    try:
        return auto.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot load {name!r}: {first_line(error)}") from error


class Job(NamedTuple):
    model: str
    new_tokens: int
    prepare: Callable[[Props], Callable[..., Any]]  # gives a function of `max_new_tokens`
    stock: bool = True  # False where stock would take minutes
    changes_model: bool = False
    cap: int | None = None  # on the process's memory, in bytes over the weights
    prompt_tokens: int | None = None  # where the output is ragged, to count its tokens
    format: str | None = None  # of quantised weights
    caches: bool = False  # whether the prefix cache is on, which needs fresh prompts in each run
    for_stock: Callable[[Props], Callable[..., Any]] | None = None  # where stock's users would go another way


def _generating(keywords: Callable[[Props], Keywords]) -> Callable[[Props], Callable[..., Any]]:
    def prepare(props: Props) -> Callable[..., Any]:
        given = keywords(props)
        return lambda **limit: props.model.generate(**given | limit)

    return prepare


def _plain(model: str, rows: int, length: int, new_tokens: int, **settings: Any) -> Job:
    return Job(model, new_tokens, _generating(lambda props: props.prompts(rows, length) | settings))


def _chat(model: str, rows: int) -> Job:
    return _plain(model, rows, 128, 128, **CHAT)


def _stop_strings(props: Props) -> Keywords:
    return props.prompts(8, 128) | CHAT | {"stop_strings": ["\nUser:", "</answer>"], "tokenizer": props.tokenizer()}


def _streamer(props: Props) -> Keywords:
    return props.prompts(1, 128) | CHAT | {"streamer": hf.TextIteratorStreamer(props.tokenizer())}


def _threads(props: Props) -> Callable[..., Any]:
    """A web app: each of 16 requests calls `generate()` in a thread of its own."""
    requests = [props.prompts(1, 100 + 13 * index) | CHAT for index in range(16)]

    def serve(**limit: Any) -> Any:
        with ThreadPoolExecutor(len(requests)) as pool:
            return list(pool.map(lambda request: props.model.generate(**request | limit), requests))[-1]

    return serve


def _prompt_lookup(props: Props) -> Keywords:
    return {name: each.repeat(1, 4) for name, each in props.prompts(1, 32).items()} | {"prompt_lookup_num_tokens": 5}


_WIDE_SEARCH = {"num_beams": 20, "num_return_sequences": 20}


def _catalogue() -> np.ndarray:
    """A recommender's million items, each four codes out of 256."""
    return np.random.default_rng(1).integers(1000, 1256, (1_000_000, 4))


def _trie_beams(props: Props) -> Keywords:
    return props.prompts(16, 128) | _WIDE_SEARCH | {"prefix_allowed_tokens_fn": TokenTrie(_catalogue(), start=128)}


def _dictionary_trie(props: Props) -> Keywords:
    root: dict[int, Any] = {}
    for item in _catalogue().tolist():
        functools.reduce(lambda node, token: node.setdefault(token, {}), item, root)

    def allowed(row: int, ids: torch.Tensor) -> list[int]:
        node, generated = root, ids[128:].tolist()
        for token in generated:
            node = node.get(token, {})
        return list(node) or generated[-1:]

    return props.prompts(16, 128) | _WIDE_SEARCH | {"prefix_allowed_tokens_fn": allowed}


_CONTACT = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "city": {"type": "string", "maxLength": 30},
    "born": {"type": "string", "format": "date"},
    "role": {"enum": ["customer", "supplier", "employee"]},
    "active": {"type": "boolean"},
}
_CONTACTS = {  # Random weights would never end a string with no limit. No row gets to the end of so many records.
    "type": "array",
    "items": {"type": "object", "properties": _CONTACT, "required": list(_CONTACT), "additionalProperties": False},
    "minItems": 8,
}


def _extraction(rows: int) -> Job:
    """Stock is given xgrammar's processor, with the schema compiled beforehand."""

    def ours(props: Props) -> Keywords:
        optional("llguidance")
        warnings.filterwarnings("ignore", "Rows? .* stopped short of a complete match")
        return props.prompts(rows, 128) | CHAT | {"json_schema": _CONTACTS, "tokenizer": props.tokenizer()}

    def theirs(props: Props) -> Callable[..., Any]:
        xgrammar, model, inputs = optional("xgrammar"), props.model, props.prompts(rows, 128) | CHAT
        tokens = xgrammar.TokenizerInfo.from_huggingface(props.tokenizer(), vocab_size=model.config.vocab_size)
        grammar = xgrammar.GrammarCompiler(tokens).compile_json_schema(_CONTACTS, any_whitespace=False)
        processor = xgrammar.contrib.hf.LogitsProcessor  # which serves one call
        return lambda **limit: model.generate(**inputs, **limit, logits_processor=[processor(grammar)])

    return Job(_1B, 128, _generating(ours), for_stock=theirs)


def _ragged_prompts(props: Props) -> Keywords:
    """Log-normal lengths around 200."""
    logs = torch.randn(64, generator=torch.Generator().manual_seed(2)) + math.log(200)
    lengths = logs.exp().long().clamp(8, 2048)
    return props.prompts(64, int(lengths.max()), lengths) | CHAT


def _shared_prefix(props: Props) -> Keywords:
    inputs = props.prompts(64, 2048 + 64)
    inputs["input_ids"][1:, :2048] = inputs["input_ids"][0, :2048]
    return inputs | CHAT


def _documents(model: str, rows: int, length: int, new_tokens: int, **settings: Any) -> Job:
    def prepare(props: Props) -> Callable[..., Any]:
        return lambda **limit: props.ask(props.fresh(rows, length), **settings, **limit)

    return Job(model, new_tokens, prepare, caches=True)


def _agent(model: str, turns: int) -> Job:
    """After a system prompt of 6,000 tokens, each turn adds a tool's result of 500, and answers in 24."""

    def converse(props: Props, **limit: Any) -> Any:
        ids = props.fresh(1, 6000)
        for _ in range(turns):
            ids = props.ask(torch.cat([ids, props.fresh(1, 500)], 1), **CHAT, **limit)
        return ids

    return Job(model, 24, lambda props: functools.partial(converse, props), caches=True)


def _few_shot(props: Props, **limit: Any) -> Any:
    """Twelve batches of 8 questions, behind the same 2,000 tokens of examples."""
    examples = props.fresh(1, 2000).expand(8, -1)
    return [props.ask(torch.cat([examples, props.fresh(8, 40)], 1), **limit) for _ in range(12)][-1]


def _embeddings(props: Props) -> Keywords:
    inputs = _ragged_prompts(props)
    return {"inputs_embeds": props.model.get_input_embeddings()(inputs.pop("input_ids")).detach()} | inputs


def _ragged_outputs(model: str, rows: int, **settings: Any) -> Job:
    """One id in 256 ends a row, so the lengths are geometric with a mean of 256."""

    def keywords(props: Props) -> Keywords:
        ends = list(range(40000, 40000 + props.model.config.vocab_size // 256))
        return props.prompts(rows, 128) | {"do_sample": True, "top_k": 0, "eos_token_id": ends} | settings

    return Job(model, 1024, _generating(keywords), stock=False, prompt_tokens=128)


def _lora(name: str, rows: int, *, autocast: bool = False) -> Job:
    def prepare(props: Props) -> Callable[..., Any]:
        peft = optional("peft")
        config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
        model, inputs = peft.get_peft_model(props.model, config).eval(), props.prompts(rows, 128)

        def generate(**limit: int) -> Any:
            with torch.autocast(props.model.device.type, torch.bfloat16) if autocast else contextlib.nullcontext():
                return model.generate(**inputs, **CHAT, **limit)

        return generate

    return Job(name, 128, prepare, changes_model=True)


def _steering(props: Props) -> Keywords:
    """A hook adds a vector to the third layer's output."""
    model = props.model
    vector = torch.randn(model.config.hidden_size, device=model.device).to(model.dtype)
    model.model.layers[:3][-1].register_forward_hook(lambda module, args, output: output + vector)
    return props.prompts(1, 128) | CHAT


def _recording(props: Props) -> Keywords:
    """Hooks keep every layer's output, for as many steps as a call has."""
    kept: collections.deque[torch.Tensor] = collections.deque(maxlen=128 * len(props.model.model.layers))
    for layer in props.model.model.layers:
        layer.register_forward_hook(lambda module, args, output: kept.append(output[:, -1]))
    return props.prompts(8, 128) | CHAT


def _music(props: Props) -> Keywords:
    props.model.float().generation_config.update(decoder_start_token_id=2048, pad_token_id=2048, bos_token_id=2048)
    return props.prompts(1, 16) | {"do_sample": True, "guidance_scale": 3.0}


def _image(props: Props) -> Keywords:
    """32 x 32 patches, which become 256 tokens."""
    model, inputs = props.model, props.prompts(1, 256 + 32)
    ids = inputs["input_ids"]
    ids[:, 4], ids[:, 5 : 5 + 256] = model.config.vision_start_token_id, model.config.image_token_id
    picture = {
        "pixel_values": torch.randn(1024, 3 * 2 * 16 * 16, device=model.device).to(model.dtype),
        "image_grid_thw": torch.tensor([[1, 32, 32]], device=model.device),
        "mm_token_type_ids": (ids == model.config.image_token_id).int(),
    }
    return inputs | picture | CHAT


def _transcription(props: Props, **settings: Any) -> Callable[..., Any]:
    """30 seconds of noise through the pipeline: features, language detection, 5 beams and the text."""
    model, (processor, config) = props.model, props.whisper()
    # Random weights would end the text or stamp a time anywhere, and Whisper then starts again from there.
    first_time = config.no_timestamps_token_id + 1 if settings else None  # which a text with timestamps must open with
    special = range(config.eos_token_id, model.config.vocab_size)
    config.suppress_tokens = [*config.suppress_tokens, *(each for each in special if each != first_time)]
    model.generation_config = config
    parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
    pipeline = hf.pipeline("automatic-speech-recognition", model, **parts, device=model.device, dtype=model.dtype)
    sound = np.random.default_rng(1).normal(0, 0.1, 30 * 16000).astype(np.float32)
    return lambda **limit: pipeline(sound, generate_kwargs={"num_beams": 5, **limit}, **settings)


def _quantised(name: str, model: str, format: str) -> dict[str, Job]:
    """Stock would expand the model for the jobs that follow."""
    jobs = {"1": _chat(model, 1), "32": _chat(model, 32), "prompt-2k": _documents(model, 1, 2048, 1)}
    return {f"{name}/{format}-{kind}": job._replace(format=format, stock=False) for kind, job in jobs.items()}


_1B, _8B = "llama-3.2-1b", "llama-3.1-8b"
JOBS: dict[str, Job] = {
    "llama-1b/chat-1": _chat(_1B, 1),
    "llama-1b/chat-32": _chat(_1B, 32),
    "llama-1b/short-answer": _plain(_1B, 1, 128, 8),
    "llama-1b/first-token": _plain(_1B, 1, 128, 1),
    "llama-1b/stop-strings": Job(_1B, 128, _generating(_stop_strings)),
    "llama-1b/threads-16": Job(_1B, 64, _threads, stock=False),
    "llama-1b/streamer": Job(_1B, 128, _generating(_streamer)),
    "llama-1b/own-processor": _plain(_1B, 8, 128, 128, **CHAT, logits_processor=[lambda ids, scores: scores + 0]),
    "llama-1b/typical": _plain(_1B, 32, 128, 128, do_sample=True, top_k=0, typical_p=0.9),
    "llama-1b/beams-16": _plain(_1B, 8, 2048, 64, num_beams=16),
    "llama-1b/long-context": _plain(_1B, 1, 16384, 64, **CHAT),
    "llama-1b/long-output": _plain(_1B, 32, 128, 2048, **CHAT)._replace(stock=False),
    "llama-1b/prompt-lookup": Job(_1B, 128, _generating(_prompt_lookup)),
    "llama-1b/trie-beams": Job(_1B, 4, _generating(_trie_beams), for_stock=_generating(_dictionary_trie)),
    "llama-1b/free-beams": _plain(_1B, 16, 128, 4, **_WIDE_SEARCH),
    "llama-1b/ragged-prompts": Job(_1B, 32, _generating(_ragged_prompts)),
    "llama-1b/embeddings": Job(_1B, 32, _generating(_embeddings)),
    "llama-1b/shared-prefix": Job(_1B, 32, _generating(_shared_prefix)),
    "llama-1b/json-1": _extraction(1),
    "llama-1b/json-32": _extraction(32),
    "llama-1b/ragged-outputs-64": _ragged_outputs(_1B, 64),
    "llama-1b/rowwise-64": _ragged_outputs(_1B, 64, logits_processor=[rowwise(lambda ids, scores: scores)]),
    "llama-1b/ragged-outputs-512": _ragged_outputs(_1B, 512),
    "llama-1b/ragged-outputs-8192": _ragged_outputs(_1B, 8192)._replace(cap=8 * 2**30),
    "llama-1b/lora-1": _lora(_1B, 1),
    "llama-1b/lora-autocast-32": _lora(_1B, 32, autocast=True),
    "llama-1b/steering-hook": Job(_1B, 128, _generating(_steering), changes_model=True),
    "llama-1b/recording-hooks": Job(_1B, 128, _generating(_recording), changes_model=True),
    "llama-1b/guidance": _plain(_1B, 1, 128, 64, **CHAT, guidance_scale=1.5),
    "llama-8b/chat-1": _chat(_8B, 1),
    "llama-8b/chat-32": _chat(_8B, 32),
    "llama-8b/first-token": _plain(_8B, 1, 128, 1),
    "llama-8b/threads-16": Job(_8B, 64, _threads, stock=False),
    "llama-8b/ragged-outputs-256": _ragged_outputs(_8B, 256),
    "llama-8b/agent": _agent(_8B, 8),
    "llama-8b/few-shot": Job(_8B, 1, lambda props: functools.partial(_few_shot, props), caches=True),
    "llama-8b/prompt-2k": _documents(_8B, 1, 2048, 1),
    "llama-8b/prompt-32k": _documents(_8B, 1, 32000, 8),
    "llama-8b/documents-16x4k": _documents(_8B, 16, 4096, 8),
    "llama-8b/long-rows-64x4k": _documents(_8B, 64, 4096, 128, **CHAT)._replace(stock=False),
    "llama-8b/nf4-1": _chat(_8B, 1)._replace(format="nf4"),
    "llama-8b/nf4-32": _chat(_8B, 32)._replace(format="nf4"),
    "llama-8b/nf4-prompt-2k": _documents(_8B, 1, 2048, 1)._replace(format="nf4"),
    "llama-8b/nf4-lora-1": _lora(_8B, 1)._replace(format="nf4"),
    "llama-8b/int8-1": _chat(_8B, 1)._replace(format="int8"),
    "llama-8b/fp8-1": _chat(_8B, 1)._replace(format="fp8"),
    **_quantised("llama-8b", _8B, "fp8-dynamic"),
    **_quantised("llama-8b", _8B, "w4a16"),
    "qwen3-0.6b/chat-1": _chat("qwen3-0.6b", 1),
    **{
        f"{model}/chat-{rows}": _chat(model, rows)
        for model in ("smollm3-3b", "qwen3.5-2b", "gemma4-e2b", "qwen3-30b-a3b", "gpt-oss-20b")
        for rows in (1, 32)
    },
    **_quantised("qwen3-30b-a3b", "qwen3-30b-a3b", "fp8-blocks"),
    **_quantised("qwen3-30b-a3b", "qwen3-30b-a3b", "w4a16"),
    **_quantised("gpt-oss-20b", "gpt-oss-20b", "mxfp4"),
    "qwen3.5-2b/ragged-prompts": Job("qwen3.5-2b", 32, _generating(_ragged_prompts)),
    "qwen3.5-2b/agent": _agent("qwen3.5-2b", 4),
    "qwen3-vl-2b/image": Job("qwen3-vl-2b", 128, _generating(_image)),
    "nllb-600m/beams": _plain("nllb-600m", 32, 48, 48, num_beams=4),
    "bart/summary": _plain("bart-large", 32, 1024, 64, num_beams=4, no_repeat_ngram_size=3),
    "musicgen/two-seconds": Job("musicgen-small", 100, _generating(_music), changes_model=True),
    "csm/two-seconds": _plain("csm-1b", 1, 16, 25, do_sample=True, depth_decoder_do_sample=True),
    "whisper-small/pipeline": Job("whisper-small", 128, _transcription, changes_model=True),
    "whisper-small/word-timestamps": Job(
        "whisper-small", 128, functools.partial(_transcription, return_timestamps="word"), changes_model=True
    ),
}
