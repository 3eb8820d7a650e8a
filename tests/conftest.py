"""Tests run on the GPU if there is one. Otherwise they run on the CPU, with the kernels in Triton's interpreter."""

import importlib.util
import os
import weakref

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

HAS_TRITON = importlib.util.find_spec("triton") is not None
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the programs that tests start

settings.register_profile(
    "quick",
    max_examples=int(os.environ.get("HYPOTHESIS_EXAMPLES", 15)),
    derandomize=True,
    database=None,
    # Shrinking a failure takes minutes, in which it looks like a hang. On a GPU it is reported as it was found.
    phases=[Phase.explicit, Phase.generate] if torch.cuda.is_available() else list(Phase),
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    if HAS_TRITON and os.environ.get("TRITON_INTERPRET"):
        from . import interpreter

        interpreter.install()


@pytest.fixture(scope="session", autouse=True)
def no_spare_compiles():
    """Hundreds of tiny models would keep the compiler busy with kernels that no test launches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hf_fastdecode.ops.backend.may_compile_for", lambda device: False)
        patch.setattr("hf_fastdecode.runner.graph_runner._SPARE_ROWS", ())
        yield


@pytest.fixture(autouse=True)
def clean_state(monkeypatch):
    monkeypatch.delenv("HF_FASTDECODE_BACKEND", raising=False)
    monkeypatch.setattr("hf_fastdecode.generation.report._warned", weakref.WeakKeyDictionary())  # Tests share models.
    torch.manual_seed(0)
    yield
    from accelerate.state import AcceleratorState

    import hf_fastdecode

    hf_fastdecode.unpatch()
    AcceleratorState._reset_state(reset_partial_state=True)  # which a trainer leaves set for the process


@pytest.fixture(autouse=True)
def kernel_failures():
    """The references would hide a kernel that does not compile. A test that makes one fail clears this list."""
    from hf_fastdecode.ops.backend import noting_failures

    with noting_failures() as reasons:
        yield reasons
    assert not reasons


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels launched so far."""
    names = []
    if HAS_TRITON:
        from hf_fastdecode.kernels.launch import Launch

        launch = Launch.__call__

        def record(self, *args):
            names.append(self.kernel.__name__)
            launch(self, *args)

        monkeypatch.setattr(Launch, "__call__", record)
    return names


def use_backend(name, monkeypatch, launches):
    if name == "triton" and not HAS_TRITON:
        pytest.skip("needs Triton")
    monkeypatch.setenv("HF_FASTDECODE_BACKEND", name)
    yield name
    assert bool(launches) == (name == "triton"), f"the {name} backend was asked for, and these kernels ran: {launches}"


@pytest.fixture(params=["torch", "triton"])
def backend(request, monkeypatch, launches):
    """Runs a test on each backend, and fails it if the wrong one did the work."""
    yield from use_backend(request.param, monkeypatch, launches)


@pytest.fixture
def kernels(monkeypatch, launches):
    """The Triton backend alone."""
    yield from use_backend("triton", monkeypatch, launches)


@pytest.fixture
def graphs(clean_state, monkeypatch):
    """Steps are captured and replayed, on the CPU by a stand-in. The list grows by one with each capture."""
    from hf_fastdecode.hf import loops
    from hf_fastdecode.runner import graphs

    from .recorded_graph import RecordedGraph

    if reason := loops.too_old_to_replay():
        pytest.skip(str(reason))
    captured, graph = [], graphs.Graph
    if not torch.cuda.is_available():
        graph = RecordedGraph
        monkeypatch.setenv("HF_FASTDECODE_BACKEND", "torch")
        monkeypatch.setattr(graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(graphs, "Graph", lambda *args: captured.append(None) or graph(*args))
    return captured


@pytest.fixture
def replayed_on_references(graphs, monkeypatch):
    """On a CPU the model's own step stays on the references, which are far quicker than the interpreter."""
    from hf_fastdecode.ops.backend import load
    from hf_fastdecode.runner import opening

    def open_forward(model, config, inputs, ids, setup, fallback):
        return opening.open_forward(model, config, inputs, ids, setup._replace(backend=load("torch")), fallback)

    if not torch.cuda.is_available():
        monkeypatch.setattr("hf_fastdecode.generation.call.open_forward", open_forward)
