"""Tiny models with draft heads, and each head's logits as transformers computes them, or else as its paper says."""

import copy
import functools
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import transformers as hf
from packaging.version import Version
from torch.nn import functional

import hf_fastdecode as fd

from .. import architectures
from ..forward.helpers import fresh
from ..helpers import DEVICE, randn
from ..models import VOCAB

HYBRIDS = ("qwen3_5_text", "falcon_h1", "mamba")
MTP, ASSISTANT = "multi-token prediction", "Gemma4AssistantForCausalLM"
WITH_HEADS = {
    "llama with EAGLE": "Eagle3Head",
    "qwen3_5_text with EAGLE": "Eagle3Head",
    "qwen3_5_text with MTP": MTP,
    "deepseek_v3 with MTP": MTP,
    "glm4_moe with MTP": MTP,
    "gemma4_text with an assistant": ASSISTANT,
    "gemma4_text with clusters": ASSISTANT,
}
_folder = tempfile.TemporaryDirectory()


@functools.cache
def hybrid(model_type):
    return architectures.build(model_type)[0]


def randomised(module, scale=0.3):
    with torch.no_grad():
        for seed, each in enumerate(module.parameters()):
            each.copy_(randn(*each.shape, scale=scale, seed=seed) + (each.ndim == 1))
    return module.eval().to(DEVICE)


def eagle_for(model, **changes):
    text = model.config.get_text_config()
    sizes = {"hidden_size": text.hidden_size, "vocab_size": text.vocab_size, "intermediate_size": 48, "head_dim": 16}
    own = {"num_attention_heads": 2, "num_key_value_heads": 1, "eagle_aux_hidden_state_layer_ids": [0, 1]}
    config = hf.LlamaConfig(**sizes | own | changes)
    return randomised(fd.Eagle3Head(config, torch.arange(3, VOCAB)[torch.arange(VOCAB - 3) % 5 > 0]))


def assistant_for(model, *, clusters=False, **changes):
    text = model.config.get_text_config()
    own = architectures._shrunk(hf.Gemma4TextConfig()) | {"hidden_size": 24, "num_hidden_layers": 3}
    own |= {"layer_types": ["sliding_attention"] * 2 + ["full_attention"], "num_kv_shared_layers": 3}
    own |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    settings = {"use_ordered_embeddings": clusters, "num_centroids": 8, "centroid_intermediate_top_k": 3}
    config = hf.Gemma4AssistantConfig(
        text_config=hf.Gemma4TextConfig(**own | changes), backbone_hidden_size=text.hidden_size, **settings
    )
    assistant = randomised(hf.Gemma4AssistantForCausalLM(config))
    if clusters:
        assistant.masked_embedding.token_ordering.copy_(randn(text.vocab_size).argsort())
    return assistant


def write_with_mtp(model_type, folder):
    """A checkpoint under the names that the type's own has. The extra layer is the last one with other weights."""
    model = architectures.build(model_type)[0]
    model.save_pretrained(folder)
    weights = safetensors.torch.load_file(file := Path(folder) / "model.safetensors")
    text = model.config.get_text_config()
    size, count = text.hidden_size, text.num_hidden_layers
    if "qwen" in model_type:
        prefix, block, names = "mtp.", "layers.0.", ["fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"]
    else:
        prefix, block, names = f"model.layers.{count}.", "", ["eh_proj", "enorm", "hnorm", "shared_head.norm"]
    last = {key.partition(f"layers.{count - 1}.")[2]: each for key, each in weights.items() if "visual" not in key}
    shapes = {block + key: each.shape for key, each in last.items() if key}
    shapes |= {f"{name}.weight": (size,) if index else (size, 2 * size) for index, name in enumerate(names)}
    for seed, (key, shape) in enumerate(shapes.items()):
        weights[prefix + key] = randn(*shape, scale=0.3, seed=seed).cpu() + (len(shape) == 1)
    safetensors.torch.save_file(weights, file, {"format": "pt"})
    return type(model)


@functools.cache
def with_head(name):
    """A model, and what its calls pass as `speculate`."""
    model_type, _, kind = name.partition(" with ")
    if kind == "MTP":
        folder = Path(_folder.name) / model_type
        model = write_with_mtp(model_type, folder).from_pretrained(folder).to(DEVICE)
        if "qwen" not in model_type:  # transformers looks for the layer where the full-sized model has it
            model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{model.config.num_hidden_layers}.*"]
        return model, True
    model = fresh("llama") if model_type == "llama" else architectures.build(model_type)[0]
    return model, eagle_for(model) if kind == "EAGLE" else assistant_for(model, clusters=kind == "clusters")


def _eagle_step(head, embeds, hidden):
    """Of all positions, from the checkpoint's weights alone."""
    weights, config, count = head.state_dict(), head.config, len(hidden)

    def norm(name, values):
        return functional.rms_norm(values, values.shape[1:], weights[f"{name}.weight"], config.rms_norm_eps)

    def linear(name, values):
        return values @ weights[f"midlayer.{name}_proj.weight"].T

    def turned(vectors):
        rates = config.rope_parameters["rope_theta"] ** -(torch.arange(8, device=DEVICE) / 8)
        pairs = torch.complex(*vectors.chunk(2, -1)) * (1j * torch.arange(count, device=DEVICE)[:, None] * rates).exp()
        return torch.cat([pairs.real, pairs.imag], -1)

    normed = norm("midlayer.hidden_norm", hidden)
    both = torch.cat([norm("midlayer.input_layernorm", embeds), normed], 1)
    queries, keys, values = (linear(f"self_attn.{each}", both).view(count, -1, 16).transpose(0, 1) for each in "qkv")
    scores = turned(queries) @ turned(keys).mT / 4 + torch.full((count, count), -torch.inf, device=DEVICE).triu(1)
    residual = normed if getattr(config, "norm_before_residual", False) else hidden
    hidden = residual + linear("self_attn.o", (scores.softmax(-1) @ values).transpose(0, 1).flatten(1))
    inner = norm("midlayer.post_attention_layernorm", hidden)
    hidden = hidden + linear("mlp.down", functional.silu(linear("mlp.gate", inner)) * linear("mlp.up", inner))
    logits = torch.full((config.vocab_size,), -torch.inf, device=DEVICE)
    logits[head.ids] = weights["lm_head.weight"] @ norm("norm", hidden)[-1]
    return logits, hidden[-1:]


@functools.cache
def stock_mtp(model):
    """transformers lacks Qwen3.5's settings, and before 5.27 its names too."""
    model, cls = copy.deepcopy(model), hf.modeling_layers.MtpModel
    if hasattr(text := model.config.get_text_config(), "linear_num_key_heads"):
        text.num_mtp_layers, text.mtp_layer_types = 1, ["full_attention"]
        if Version(hf.__version__) < Version("5.27"):
            stored, own = safetensors.torch.load_file(Path(model.name_or_path) / "model.safetensors"), cls(model, 1)
            names = {"mtp_block": "layers.0", "eh_proj": "fc", "post_norm": "norm"}
            names |= {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
            for name, module in own.layers[0].named_children():
                module.load_state_dict({key: stored[f"mtp.{names[name]}.{key}"] for key in module.state_dict()})
            return own.to(DEVICE).eval()
    return cls.from_pretrained(model).to(DEVICE).eval()


@torch.no_grad()
def expected_logits(model, head, ids, length):
    """Of the draft after these ids, of which those from `length` on are earlier drafts."""
    is_assistant = type(head).__name__ == ASSISTANT
    more = {"return_shared_kv_states": True} if is_assistant else {}
    outputs = model(ids[None, : length - 1], output_hidden_states=True, use_cache=False, **more)
    embeds, hidden = model.get_input_embeddings()(ids), outputs.hidden_states[-1][0]
    if isinstance(head, fd.Eagle3Head):
        hidden = head.fc(torch.cat([outputs.hidden_states[each][0] for each in head.taps(len(model.model.layers))], 1))
    for end in range(length, len(ids) + 1):
        if is_assistant:
            shared = dict(outputs.shared_kv_states)
            shared["sliding_attention"] = [x[:, :, -architectures.WINDOW :] for x in shared["sliding_attention"]]
            both, position = torch.cat([embeds[end - 1], hidden[-1]]), ids.new_tensor([[length - 1]])
            drafted = head(inputs_embeds=both[None, None], position_ids=position, shared_kv_states=shared)
            logits, newest = drafted.logits[0, 0], drafted.last_hidden_state[0]
            logits = logits.masked_fill(logits == logits.min(), -torch.inf) if head.masked_embedding else logits
        elif head is True:
            positions = torch.arange(1, end, device=DEVICE)[None]
            if hasattr(model.get_decoder().rotary_emb, "mrope_section"):
                positions = positions.expand(3, -1, -1)
            own = stock_mtp(model)
            angles = own.rotary_emb(hidden, positions)
            newest = own.layers[0](embeds[None, 1:end], hidden[None], angles, None, None, None)[0, -1:]
            logits = own.shared_head(newest)[0]
        else:
            logits, newest = _eagle_step(head, embeds[1:end], hidden)
        hidden = torch.cat([hidden, newest])
    return logits
