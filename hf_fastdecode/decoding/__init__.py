"""What a patched `generate()` runs: keywords, then the processor list, a plan, and one of two loops. Private."""
