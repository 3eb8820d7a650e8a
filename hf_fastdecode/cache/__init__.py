"""The paged KV cache, prefix sharing, and conversion to and from transformers' caches. Private."""
