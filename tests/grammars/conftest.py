import pytest

pytest.importorskip("llguidance")
