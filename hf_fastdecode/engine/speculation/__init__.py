"""Speculative decoding: each step checks some drafts of each row, and keeps them while they are what it draws."""
