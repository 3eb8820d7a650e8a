import collections

import pytest
import torch

import hf_fastdecode as fd
from hf_fastdecode.runner.step_graph import StepGraph

from ..conftest import use_backend
from ..helpers import ON_GPU
from .helpers import DETAILS, compare, inputs_for, steps


@pytest.fixture(autouse=True)
def captures(graphs):
    return graphs


@pytest.fixture(autouse=True)
def any_number_of_cuts(monkeypatch):
    """Tiny models have few ops between them."""
    monkeypatch.setattr("hf_fastdecode.runner.cut_graph.FEWEST_OPS", 0)


@pytest.fixture(params=["triton"] if ON_GPU else ["torch", "triton"])
def backend_of_replay(request, graphs, monkeypatch, launches):
    """On a GPU only the kernels replay the forward."""
    yield from use_backend(request.param, monkeypatch, launches)


@pytest.fixture
def step_of(kernels, launches, monkeypatch):
    """Compares a call with stock's, or makes `call`. Returns the decode step's launches and its PyTorch ops."""
    compute, seen = StepGraph.compute, {}

    def noting(step, model):
        if step.shape.geometry.causal:
            return compute(step, model)
        first = len(launches)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            logits = compute(step, model)
        seen.update(launches=launches[first:], ops=collections.Counter(each.name for each in profile.events()))
        return logits

    def step_of(model, inputs=None, call=None):
        if call is None:
            compare(model, "", **inputs or inputs_for(model, rows=1), **steps(3), **DETAILS)
        else:
            call(model)
        assert fd.last_run(model).cuda_graph and "failed" not in str(fd.last_run(model))
        return seen["launches"], seen["ops"]

    monkeypatch.setattr(StepGraph, "compute", noting)
    return step_of
