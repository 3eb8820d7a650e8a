"""The sentences that say why a forward was not replayed."""

from collections.abc import Sequence

ONE_TOKEN = "No graph was replayed, because the call ended with its first token."
ON_CPU = "No graph was replayed, because the inputs are on cpu."
EAGERLY = "ran eagerly"


def because(obstacles: Sequence[str]) -> str:
    return "; and because ".join(obstacles)


class Unsupported(Exception):
    """The model's own code must run. Each argument is an obstacle, and completes "because ..."."""

    def __str__(self) -> str:
        return because(self.args)


class Inconclusive(Unsupported):
    """An obstacle of this call alone, which is not remembered."""


def ran_eagerly(cause: str, after_tokens: int = 0) -> str:
    start = f"After {after_tokens} tokens the" if after_tokens else "The"
    return f"{start} forward {EAGERLY}, on an ordinary cache, because {cause}."


def ran_without_graph(cause: str) -> str:
    return f"Some steps {EAGERLY}, because {cause}."


def prefilled_itself(cause: str) -> str:
    return f"The model's own forward took the prompts, with their padding, because {cause}."
