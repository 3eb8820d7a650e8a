"""The example that generates over a data set, on a local Ray instance."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HOME

from ..helpers import ON_GPU

ROOT = Path(__file__).parents[2]


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="compares with one process on the CPU")
def test_two_workers_give_one_process_s_texts(capsys, tmp_path):
    pytest.importorskip("ray.data")
    runpy.run_path(str(ROOT / "examples/split_prompts.py"))
    alone = capsys.readouterr().out.splitlines()
    # Ray stays on the loopback. Without this file it would ask each cloud's metadata service where it runs.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0")
    env = (
        os.environ
        | {"HOME": str(tmp_path), "HF_HOME": HF_HOME}
        | {
            "RAY_ADDRESS": "local",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
    )
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, "examples/ray_data.py", "2"]
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-3000:]
    assert len(set(alone)) == 5 and [each for each in result.stdout.splitlines() if each[:1] in ("'", '"')] == alone
