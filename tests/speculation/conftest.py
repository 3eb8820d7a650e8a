import pytest

from ..conftest import use_backend
from ..helpers import ON_GPU


@pytest.fixture(autouse=True)
def captures(graphs):
    return graphs


@pytest.fixture(params=["triton"] if ON_GPU else ["torch", "triton"])
def backend(request, graphs, monkeypatch, launches):
    """On a GPU only the kernels replay the forward."""
    yield from use_backend(request.param, monkeypatch, launches)
