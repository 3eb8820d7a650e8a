"""The model's side of a loop: logits for the next token, and the cache behind them."""

from .eager import Forward
from .shared import choose_forward
from .shelf import Shelf

__all__ = ["Forward", "Shelf", "choose_forward"]
