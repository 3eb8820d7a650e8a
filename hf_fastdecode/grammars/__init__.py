"""Structured output: reads schemas, patterns and grammars, and asks llguidance which tokens they allow."""
