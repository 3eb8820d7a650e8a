"""The KV cache: counted pages, shared prefixes, and the way to and from transformers' caches. Private."""
