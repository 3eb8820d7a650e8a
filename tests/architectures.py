"""Tiny random models of many architectures, made by shrinking each one's default config.

`python -m tests.architectures` compares each with stock, and prints the path that it took as JSON.
"""

import copy

import torch
import transformers as hf

from .helpers import DEVICE, randn
from .models import BOS, EOS, PAD, prompts

VOCAB, IMAGE, AUDIO = 96, 90, 91

_SIZES = {
    VOCAB: "vocab_size decoder_vocab_size vocab_size_per_layer_input",
    32: "hidden_size d_model n_embd embed_dim word_embed_proj_dim projection_dim mamba_d_ssm out_hidden_size "
    "lru_width attention_hidden_size",
    64: "intermediate_size ffn_dim d_ff dff n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp max_position_embeddings n_positions "
    "max_target_positions max_seq_len",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers depth "
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads attention_heads "
    "num_key_value_heads num_experts_per_tok moe_topk",
    4: "num_local_experts num_experts n_routed_experts state_size mamba_d_state sliding_window",
    16: "head_dim d_kv v_head_dim kv_lora_rank q_lora_rank",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
TOKENS = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS, "decoder_start_token_id": BOS}
