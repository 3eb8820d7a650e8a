from ..generation.report import Run

__all__ = ["Run"]
