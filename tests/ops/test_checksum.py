import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_fastdecode.ops import checksum
from hf_fastdecode.ops.checksum import Checksum

from ..helpers import randint, randn

pytestmark = pytest.mark.every_triton


@given(st.integers(0, 17), st.sampled_from([1, 15, 16, 37, 20_011, 70_000]), st.data())
def test_it_sees_any_bit_of_a_tensor_and_none_around_it(backend, monkeypatch, start, size, data):
    monkeypatch.setattr(checksum, "_PIECE", 2**15)
    memory = randint(256, start + size + 20).byte()
    tensors, total = [randn(3), memory[start : start + size], randn(0)], Checksum()
    before = total(tensors, backend)
    memory[:start] ^= 1
    memory[start + size :] ^= 1
    assert total(tensors, backend) == before
    for place in {0, size - 1, data.draw(st.integers(0, size - 1))}:
        tensors[1][place] ^= (bit := 1 << data.draw(st.integers(0, 7)))
        assert total(tensors, backend) != before
        tensors[1][place] ^= bit
    assert total(tensors, backend) == before


CHANGES = {
    "two rows swapped": lambda weight: weight[[3, 4]].flip(0),
    "two columns swapped": lambda weight: weight[[3, 4]][:, [2, 1, 0, *range(3, 4096)]],
    "every sign flipped": lambda weight: -weight[[3, 4]],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("change", CHANGES)
def test_it_sees_changes_that_a_plain_sum_would_miss(backend, change, dtype):
    weight, total = randn(8, 4096, dtype=dtype), Checksum()
    before = total([weight.T], backend)
    weight[[3, 4]] = CHANGES[change](weight)
    assert total([weight.T], backend) != before


def test_it_tells_which_tensors_have_changed(backend, monkeypatch):
    monkeypatch.setattr(checksum, "_PIECE", 2**10)
    tensors, total = [*randn(3, 1024), randn(0), randn(5)], Checksum()
    before = total.sums(tensors, backend)
    assert total.changed(tensors, backend, before) == set()
    tensors[1][-1], tensors[4][0] = 7, 7
    assert total.changed(tensors, backend, before) == {tensors[1].data_ptr(), tensors[4].data_ptr()}
