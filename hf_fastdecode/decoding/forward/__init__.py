"""The model's side of a loop: logits for the next token, and the cache behind them."""

from . import graphs
from .choice import choose_forward, device_obstacle
from .eager import Forward
from .families import Unsupported
from .shared import Setup, SharedForward
from .shelf import Shelf

__all__ = ["Forward", "Setup", "SharedForward", "Shelf", "Unsupported", "choose_forward", "device_obstacle", "graphs"]
