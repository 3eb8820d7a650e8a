"""Every private name of transformers that this package relies on, and every difference between its releases. Private.

Differences are found by running the installed code. Only the replayed forward goes by version number, because it rests
on what each model's step was seen to do.
"""
