"""Runs steps through a model: graph capture and replay, and the eager fallback. Private."""
