"""One `generate()` call: its keywords, its processor list, its outputs and its report. Private."""
