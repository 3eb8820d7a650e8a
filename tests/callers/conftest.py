import pytest
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode.generation.call import Call

from .hub_kernels import LAYERS


@pytest.fixture(autouse=True)
def captures(graphs):
    return graphs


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


@pytest.fixture
def hub_kernels(monkeypatch):
    """Models load as on a GPU, with only the download replaced. Gives the `kernels` package, if it would be used."""
    if not hasattr(hf.PreTrainedModel, "reset_kernels") or not hf.utils.is_kernels_available():
        return None
    import kernels

    monkeypatch.setattr(kernels.LayerRepository, "load", lambda repo: LAYERS[repo.layer_name])
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_device_type", lambda device: "cuda")
    monkeypatch.setattr("kernels._internals.layer.repos._find_capability", lambda *args: 90)
    monkeypatch.setattr("kernels._internals.layer.layer._CACHED_LAYER", {})
    return kernels
