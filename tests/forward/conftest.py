import pytest

from hf_fastdecode import compat
from hf_fastdecode.decoding.forward import program

from ..helpers import ON_GPU


@pytest.fixture(autouse=True)
def shared_cache_on_the_cpu(clean_state, monkeypatch):
    if reason := compat.too_old_to_replay():
        pytest.skip(reason)
    if not ON_GPU:
        monkeypatch.setenv("HF_FASTDECODE_BACKEND", "torch")


@pytest.fixture
def captures(monkeypatch):
    """Grows by one with each graph that is captured."""
    seen, graph = [], program.Graph
    monkeypatch.setattr(program, "Graph", lambda *args: seen.append(None) or graph(*args))
    return seen
