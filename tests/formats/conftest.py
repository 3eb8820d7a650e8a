from ..forward.conftest import any_number_of_cuts, backend_of_replay, captures, step_of

__all__ = ["any_number_of_cuts", "backend_of_replay", "captures", "step_of"]
