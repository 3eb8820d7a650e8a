"""Prompts that are more than ids: `inputs_embeds`, or text around images or sound.

The model's own code runs up to its decoder, encoders included, and is stopped there. The engine then prefills what the
decoder was about to be given, without its padding. That works if each of those inputs belongs to single tokens.
"""

import functools
import inspect
import secrets
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import Cache

from ..cache.prefixes import Prompt
from ..fallbacks import Code, Fallback, Unsupported
from ..hf import loops
from ..model import images, quirks
from ..model.copies import with_changes
from ..model.step import EMBEDS, Given, Kinds
from ..ops.devices import upload
from .inputs import TOKENIZERS, Names

_HASHED = 2**23  # words at a time


class Embedded(NamedTuple):
    """One prompt's part of the decoder's inputs."""

    kinds: Kinds
    given: Given
    positions: np.ndarray  # (axis, token)

    def part(self, start: int, end: int) -> "Embedded":
        given = {name: each[start:end] for name, each in self.given.items()}
        return Embedded(self.kinds, given, self.positions[:, start:end])


class _Reached(Exception):
    """Carries the decoder's arguments."""


def _unsupported(text: str) -> Unsupported:
    return Unsupported(Fallback(Code.INPUTS, text))


def decoder_inputs(model: Any, config: Any, inputs: dict[str, Any], ids: torch.Tensor) -> dict[str, Any]:
    decoder = model.get_decoder()
    names = list(inspect.signature(type(decoder).forward).parameters)[1:]

    def stop(*args: Any, **kwargs: Any) -> None:
        raise _Reached(dict(zip(names, args, strict=False), **kwargs))

    if decoder is model or isinstance(decoder, torch.nn.Linear):
        raise _unsupported("the model has no decoder that could be given embeddings")
    copies = with_changes(model, {**images.encoding_each_once(model), decoder: {"forward": stop}})
    try:
        loops.prefill(copies[model], ids, config, dict(inputs), sampling=False)
    except _Reached as reached:
        return reached.args[0]
    finally:
        for module, own in copies.items():
            vars(module).update({name: vars(own)[name] for name in quirks.UNREAD_ATTRIBUTES if name in vars(own)})
    raise _unsupported("the model does not call its decoder")


def _is_setting(value: Any) -> bool:
    return isinstance(value, bool | int | float | str | Cache | None) or (
        type(value) in (dict, list, tuple) and not value
    )


def _is_same(first: Any, second: torch.Tensor | None) -> bool:
    if first is second:
        return True
    return isinstance(first, torch.Tensor) and second is not None and torch.equal(first, second.to(first))


def _is_causal(mask: Any, is_real: torch.Tensor, windows: set[int | None]) -> bool:
    """Whether it hides just what a text's mask would, in a layer with one of these windows."""
    if isinstance(mask, dict):
        return all(each is None or _is_causal(each, is_real, windows) for each in mask.values())
    if not isinstance(mask, torch.Tensor) or mask.shape != (len(is_real), 1, *[is_real.shape[1]] * 2):
        return _is_same(mask, is_real) or (mask is None and bool(is_real.all()))

    def is_band(own: torch.Tensor, real: torch.Tensor, window: int | None) -> bool:
        seen = own if own.dtype == torch.bool else own == 0
        return torch.equal(seen[real], (torch.ones_like(seen).tril().triu(1 - (window or len(seen))) & real)[real])

    return any(all(is_band(*row, window) for row in zip(mask[:, 0], is_real, strict=True)) for window in windows)


def without_padding(
    decoder: Any,
    given: dict[str, Any],
    inputs: dict[str, Any],
    names: Names,
    is_real: np.ndarray,
    windows: set[int | None],
) -> Embedded:
    """The real tokens of all rows, one after another. `given` is what `decoder_inputs` has made of the `inputs`."""
    if given.get(EMBEDS) is None or given.get(names.ids) is not None:
        raise _unsupported("the decoder is given ids beside the other inputs")
    mask, positions = given.get(names.mask), inputs.get(names.positions)
    if mask is not inputs.get(names.mask) and not _is_causal(mask, upload(is_real, given[EMBEDS].device), windows):
        raise _unsupported("its mask for these inputs is not causal")
    if not _is_same(given.get(names.positions), positions):
        raise _unsupported("the model makes positions of its own for these inputs")
    tensors = {
        name: each for name, each in given.items() if name not in (*names[1:3], *TOKENIZERS) and not _is_setting(each)
    }
    if quirks.DEEPSTACK in tensors and hasattr(decoder, quirks.ADD_DEEPSTACK):
        features, is_image = torch.stack(tensors[quirks.DEEPSTACK], 1), tensors[quirks.DEEPSTACK_MASK]
        tensors[quirks.DEEPSTACK] = features.new_zeros(*is_image.shape, *features.shape[1:]).index_put_(
            (is_image,), features
        )
    for name, each in tensors.items():
        if not isinstance(each, torch.Tensor) or each.shape[:2] != is_real.shape:
            raise _unsupported(f"the decoder's `{name}` does not have one entry for each token of the prompts")
    places = np.cumsum(is_real, 1) - 1 if positions is None else positions.cpu().numpy()
    if ((places := places.reshape(-1, *is_real.shape)[:, is_real].astype(np.int64)) < 0).any():
        raise _unsupported("some positions are negative")
    rows, columns = upload(np.stack(is_real.nonzero()), tensors[EMBEDS].device)
    real = {name: each[rows, columns] for name, each in tensors.items()}
    return Embedded(tuple((name, each.shape[1:], each.dtype) for name, each in real.items()), real, places)


@functools.cache
def _factors(name: str, words: int, device: torch.device) -> torch.Tensor:
    """They are secret, so nobody can make up inputs with the hash of others."""
    return torch.frombuffer(bytearray(secrets.token_bytes(8 * words)), dtype=torch.int64).to(device)


def _hashes(name: str, values: torch.Tensor) -> torch.Tensor:
    """Of each token's bits, by a universal hash. Two that differ collide with a probability of 2^-47 at most."""
    words = values.contiguous().view(-1).view(torch.int16 if values.itemsize > 1 else torch.uint8).view(len(values), -1)
    factors = _factors(name, words.shape[1], values.device)
    return torch.cat([(each * factors).sum(1) for each in words.split(max(_HASHED // words.shape[1], 1))])


def _ids_of(whole: Embedded, firsts: np.ndarray, ids: torch.Tensor | None, embed: Any) -> np.ndarray:
    """A token keeps its id if the decoder gets nothing for it but that id's embedding, at the next position."""
    embeds = whole.given[EMBEDS]
    hashes = _hashes("positions", upload(whole.positions.T, embeds.device))
    for name, each in whole.given.items():
        hashes += _hashes(name, each)
    hashes |= -(2**63)
    if ids is not None:
        is_plain = (embed(ids) == embeds).all(1)
        for each in (each for each in whole.given.values() if each is not embeds):
            is_plain &= (each == 0).reshape(len(each), -1).all(1)
        before = np.roll(whole.positions, 1, 1)
        before[:, firsts] = -1
        hashes = ids.where(is_plain & upload((whole.positions == before + 1).all(0), ids.device), hashes)
    return hashes.cpu().numpy()


def prompts_of(model: Any, whole: Embedded, ids: torch.Tensor | None, is_real: np.ndarray) -> list[Prompt]:
    """One for each row. `ids` are padded. They are None if the caller gave the embeddings."""
    ends, embed = np.cumsum(is_real.sum(1)), model.get_input_embeddings()
    firsts = np.append(0, ends[:-1])
    if ids is not None:
        ids = ids[upload(is_real, ids.device)].long().clamp(0, embed.weight.shape[0] - 1)
    tokens, distinct = _ids_of(whole, firsts, ids, embed), dict[bytes, Prompt]()
    prompts = []
    for first, end in zip(firsts.tolist(), ends.tolist(), strict=True):
        if (key := tokens[first:end].tobytes()) not in distinct:
            distinct[key] = Prompt(key, whole.part(first, end), whole.positions[:, end - 1] + 1 - (end - first))
        prompts.append(distinct[key])
    return prompts
