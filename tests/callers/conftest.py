import pytest
from accelerate.state import AcceleratorState

import hf_fastdecode as fd
from hf_fastdecode.decoding.call import Call


@pytest.fixture(autouse=True)
def captures(graphs):
    yield graphs
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def runs(monkeypatch):
    """Patches every model, and lists the `Run` of each call."""
    seen, generate = [], Call.generate

    def noting(call, *args):
        output = generate(call, *args)
        seen.append(call.run)
        return output

    monkeypatch.setattr(Call, "generate", noting)
    fd.patch()
    return seen
