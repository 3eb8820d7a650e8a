import pytest


@pytest.fixture(autouse=True)
def captures(graphs):
    return graphs
