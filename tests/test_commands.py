import json
import logging
import runpy
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

from hf_fastdecode import __main__ as demo
from hf_fastdecode.bench import __main__ as bench
from hf_fastdecode.bench import heads, job_list, start, step, workloads
from hf_fastdecode.runner.step_graph import StepGraph

from .forward.helpers import NEEDS_5_17
from .grammars.helpers import byte_tokenizer
from .models import build, tiny, tokenizer

ROOT = Path(__file__).parents[1]
EXAMPLES = sorted(
    each for each in ROOT.glob("examples/*.py") if each.stem not in ("chat_server", "ray_data")
)  # which have their own tests


@pytest.mark.hub
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-t5/t5-small"])
def test_the_demo_compares_both_modes(capsys, name):
    assert demo.main(["--model", name, "--prompt", "translate English to German: Hello", "--max-new-tokens", "4"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("tokens match: yes") == printed.count("loop:         fused") == 2
    assert printed.count("tokens/s") == 4


def test_a_model_that_cannot_be_loaded_gets_one_line(capsys, tmp_path):
    assert demo.main(["--model", str(tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"error: cannot load the model '{tmp_path}': ")


@pytest.mark.hub
@pytest.mark.parametrize(
    ("options", "message"), [(["--prompt", ""], "no tokens"), (["--max-new-tokens", "2000"], "1024")]
)
def test_the_demo_refuses_a_prompt_that_does_not_fit(capsys, options, message):
    assert demo.main(["--model", "distilbert/distilgpt2", *options]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.fixture
def small(tmp_path):
    save_file({"logits": 3 * torch.randn(4, 200)}, tmp_path / "logits.safetensors")
    return ["--logits", str(tmp_path / "logits.safetensors"), "--vocab", "256", "--batch", "2", "--rounds", "1"]


@pytest.mark.parametrize(("suite", "rows"), [("step", 13), ("mask", 13), ("beam", 1), ("controls", 1)])
def test_a_benchmark_prints_a_table_and_writes_json(capsys, tmp_path, small, suite, rows):
    assert bench.main([suite, *small, "--json", str(tmp_path / "out.json")]) == 0
    saved = json.loads((tmp_path / "out.json").read_text())
    assert len(saved["results"]) == rows and saved["environment"]["torch"]
    assert sum(line.startswith("|") for line in capsys.readouterr().out.splitlines()) == rows + 2


def test_the_generate_benchmark_prints_json(capsys, monkeypatch):
    monkeypatch.setitem(workloads.ARCHITECTURES, "tiny", lambda: tiny("llama").config)
    sizes = ["--batch", "2", "--new-tokens", "3", "--rounds", "1"]
    assert bench.main(["generate", "--model", "tiny", *sizes, "--against", "stock", "eager", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [row["mode"] for row in results] == ["greedy", "chat", "beams"]
    assert all(row["speedup"] == pytest.approx(row["stock_ms_per_step"] / row["our_ms_per_step"]) for row in results)
    assert all(row["eager_ms_per_step"] > 0 for row in results)


@NEEDS_5_17
@pytest.mark.parametrize(("name", "mode"), [("llama", "rollouts"), ("bart", "summary"), ("whisper", "5-beams")])
def test_the_generate_benchmark_checks_the_shared_cache(capsys, monkeypatch, name, mode):
    monkeypatch.setitem(workloads.ARCHITECTURES, name, lambda: tiny(name).config)
    monkeypatch.setenv("HF_FASTDECODE_BACKEND", "triton" if torch.cuda.is_available() else "torch")
    arguments = ["generate", "--model", name, "--mode", mode, "--batch", "2", "--new-tokens", "6", "--rounds", "1"]
    assert bench.main(arguments) == 0
    feed = StepGraph.feed
    monkeypatch.setattr(
        StepGraph, "feed", lambda self, tokens, clock, vocab: feed(self, tokens + 7 * clock, clock, vocab)
    )
    assert bench.main(arguments) == 2
    assert "differs from stock's" in capsys.readouterr().err


def test_the_benchmark_of_random_calls(capsys, monkeypatch):
    monkeypatch.setitem(workloads.ARCHITECTURES, "tiny", lambda: tiny("llama").config)
    assert bench.main(["calls", "--model", "tiny", "--calls", "4", "--tokens", "16", "--rounds", "2", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["results"]
    assert row["speedup"] == pytest.approx(row["warm_stock_s"] / row["our_s"])
    assert row["replayed"] == 4 * torch.cuda.is_available()


@pytest.mark.parametrize("stock", [False, True])
def test_the_benchmark_of_first_calls(graphs, capsys, monkeypatch, stock):
    monkeypatch.setitem(workloads.ARCHITECTURES, "tiny", lambda: build("llama", max_position_embeddings=1024).config)
    for name, (rows, length, _, settings) in start.CALLS.items():
        monkeypatch.setitem(start.CALLS, name, (rows, length, 3, settings))
    assert bench.main(["start", "--model", "tiny", *["--stock"] * stock, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["results"]
    assert [(row["call"], row["replayed"]) for row in rows] == [(name, not stock) for name in start.CALLS]


def test_the_benchmark_of_speculation(graphs, capsys, monkeypatch, tmp_path):
    monkeypatch.setitem(workloads.ARCHITECTURES, "llama-3.1-8b", lambda: tiny("llama").config)
    for each in (build("llama"), tokenizer()):
        each.save_pretrained(tmp_path)
    options = ["--model", str(tmp_path), "--batch", "1", "--new-tokens", "9", "--drafts", "3", "--rounds", "1"]
    assert bench.main(["speculate", "--task", "chat", "step", "--draft", str(tmp_path), *options, "--json"]) == 0
    chat, step = json.loads(capsys.readouterr().out)["results"]
    assert chat["accepted"] > 0 and step["task"] == "step"
    assert chat["speedup"] == pytest.approx(chat["plain_ms"] / chat["our_ms"])


@pytest.mark.parametrize(("kind", "drafter"), [("eagle", "Eagle3Head"), ("mtp", "multi-token prediction")])
def test_the_benchmark_drafts_with_heads(graphs, capsys, tmp_path, kind, drafter):
    for each in (model := build("llama", 5), tokenizer()):
        each.save_pretrained(tmp_path)
    heads.eagle_for(model).save_pretrained(tmp_path / "head")
    models = ["--model", str(tmp_path), "--step-model", str(tmp_path), "--head", str(tmp_path / "head")]
    options = ["--step-head", kind, "--batch", "1", "--new-tokens", "9", "--drafts", "3", "--rounds", "1", "--json"]
    assert bench.main(["speculate", "--task", "chat", "step", *models, *options]) == 0
    chat, step = json.loads(capsys.readouterr().out)["results"]
    assert (chat["drafter"], step["drafter"]) == ("Eagle3Head", drafter) and step["accepted"] == step["drafted"] > 0


@pytest.fixture
def tiny_jobs(graphs, monkeypatch, tmp_path):
    """Runs some jobs on tiny models with their real vocabulary's range, for three tokens. Returns their rows."""

    def config(name, **changes):
        return build(name, vocab_size=51865, **changes).config

    whisper = {"num_mel_bins": 80, "max_source_positions": 1500, "decoder_start_token_id": 50258}
    whisper |= {"decoder_layers": 4, "decoder_attention_heads": 6, "d_model": 48}  # for the heads that align words
    for name, make in [
        ("llama-3.2-1b", lambda: config("llama")),
        ("llama-3.1-8b", lambda: config("qwen3")),
        ("whisper-small", lambda: config("whisper", **whisper)),
    ]:
        monkeypatch.setitem(workloads.ARCHITECTURES, name, make)
    for name, job in job_list.JOBS.items():
        monkeypatch.setitem(job_list.JOBS, name, job._replace(new_tokens=3))
    tokenizer().save_pretrained(tmp_path)

    def run(*arguments):
        options = ["--rounds", "1", "--tokenizer", str(tmp_path), "--json", str(tmp_path / "out.json")]
        assert bench.main(["jobs", *options, *arguments]) == 0
        return json.loads((tmp_path / "out.json").read_text())["results"]

    return run


@pytest.mark.slow
def test_the_jobs_say_which_forward_ran(tiny_jobs):
    rows = tiny_jobs(*(f"llama-1b/{name}" for name in ("chat-1", "str", "own", "prompt-lookup", "trie", "lora")))
    assert [row["forward"] for row in rows] == ["replayed"] * 7
    assert all(row["speedup"] == pytest.approx(row["stock_ms"] / row["our_ms"]) for row in rows)
    assert tiny_jobs("llama-1b/chat-1", "--no-stock")[0]["stock_ms"] is None
    assert list(tiny_jobs("llama-1b/chat-1", "--warm")[0]) == ["job", "first_call_s"]


@pytest.mark.slow
def test_only_the_jobs_with_fresh_prompts_use_the_prefix_cache(tiny_jobs, monkeypatch):
    """Their prompts are cut to a tenth, which still leaves the agent's long enough."""
    fresh, counts, own = job_list.Props.fresh, [], bench.jobs.last_run
    monkeypatch.setattr(job_list.Props, "fresh", lambda props, rows, length: fresh(props, rows, length // 10))
    monkeypatch.setattr(bench.jobs, "last_run", lambda model: counts.append(own(model).cached_tokens) or own(model))
    monkeypatch.setitem(job_list.JOBS, "llama-1b/long-context", job_list._plain("llama-3.2-1b", 1, 300, 3))
    tiny_jobs("llama-1b/long-context", "llama-8b/agent", "llama-8b/prompt-32k", "--no-stock", "--rounds", "3")
    assert list(map(bool, counts)) == [False, True, False]


@pytest.mark.slow
def test_the_jobs_on_quantised_weights(tiny_jobs):
    pytest.importorskip("bitsandbytes"), pytest.importorskip("torchao")
    rows = tiny_jobs("llama-8b/nf4-lora", "llama-8b/int8", "llama-8b/fp8-1", "--no-stock")
    assert [row["forward"] for row in rows] == ["replayed"] * 3


@pytest.mark.slow
def test_the_jobs_on_quantised_checkpoints(tiny_jobs, monkeypatch):
    pytest.importorskip("compressed_tensors")
    sizes, experts = workloads._shape(51865, 128, 128, 1, 2, 2), {"num_local_experts": 4, "num_experts_per_tok": 2}
    configs = {"llama-3.1-8b": hf.LlamaConfig(**sizes), "gpt-oss-20b": hf.GptOssConfig(**sizes, **experts)}
    configs["qwen3-30b-a3b"] = hf.Qwen3MoeConfig(**sizes, **experts, moe_intermediate_size=128)
    for name, config in configs.items():
        monkeypatch.setitem(workloads.ARCHITECTURES, name, lambda config=config: config)
    own, reasons = bench.jobs.last_run, []
    monkeypatch.setattr(bench.jobs, "last_run", lambda model: reasons.extend(own(model).reasons) or own(model))
    rows = tiny_jobs(
        *(name for name, job in job_list.JOBS.items() if job.format and not job.stock and name[-2:] == "-1")
    )
    assert [row["forward"] for row in rows] == ["replayed"] * 5 and "expanded" not in str(reasons)


@pytest.mark.slow
def test_the_benchmark_of_grpo(graphs, capsys, monkeypatch):
    pytest.importorskip("trl")
    monkeypatch.setitem(workloads.ARCHITECTURES, "qwen3-0.6b", lambda: build("qwen3").config)
    assert bench.main(["grpo", "--kind", "lora", "--batch", "1", "--new-tokens", "3", "--rounds", "1", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["results"]
    assert row["forward"] == "replayed" and 0 < row["our_gap_millinats"] < 100
    assert row["our_rollout_s"] < row["our_step_s"] and row["stock_rollout_s"] < row["stock_step_s"]


@pytest.mark.hub
@pytest.mark.slow
def test_the_jobs_with_real_tokenizers(tiny_jobs):
    rows = tiny_jobs("whisper", "--whisper", "openai/whisper-tiny")
    assert [row["forward"] for row in rows] == ["replayed"] * 2


def test_the_jobs_with_hooks_and_guidance_are_replayed(tiny_jobs):
    rows = tiny_jobs("llama-1b/steering", "llama-1b/recording", "llama-1b/guidance")
    assert [row["forward"] for row in rows] == ["replayed"] * 3


@pytest.mark.slow
def test_the_jobs_with_a_schema_or_a_rowwise_processor(tiny_jobs, tmp_path):
    pytest.importorskip("llguidance"), pytest.importorskip("xgrammar")
    byte_tokenizer().save_pretrained(tmp_path)
    rows = tiny_jobs("llama-1b/json-1", "llama-1b/rowwise")
    assert [row["forward"] for row in rows] == ["replayed"] * 2 and rows[0]["stock_ms"]


def test_a_job_that_does_not_exist_gets_one_line(capsys):
    assert bench.main(["jobs", "llama-2b"]) == 2
    assert capsys.readouterr().err == "error: no job's name starts with 'llama-2b'; --help lists them\n"


def test_a_wrong_result_is_not_timed(capsys, monkeypatch, small):
    monkeypatch.setattr(step, "start_ours", lambda processors, logits, ids, draw: lambda: -ids[:, 0] - 1)
    assert bench.main(["step", *small]) == 2
    printed = capsys.readouterr()
    assert not printed.out and "differs from stock's" in printed.err


def test_an_interrupted_benchmark_keeps_what_it_measured(capsys, monkeypatch, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr(step, "cases", lambda arguments, device: [lambda: {"batch": 7}, interrupt])
    with pytest.raises(KeyboardInterrupt):
        bench.main(["step", "--json", str(tmp_path / "out.json")])
    assert json.loads((tmp_path / "out.json").read_text())["results"] == [{"batch": 7}]
    assert "7 |" in capsys.readouterr().out


@pytest.mark.parametrize("options", [["--logits", "absent.safetensors"], ["--json", "absent/out.json"]])
def test_a_bad_path_gets_one_line(capsys, options):
    assert bench.main(["step", *options]) == 2
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "error" in line]
    assert options[1] in line


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs_on_the_fast_path(graphs, capsys, caplog, monkeypatch, tmp_path, path):
    if library := {"steering": "pyvene", "extract_records": "llguidance"}.get(path.stem):
        pytest.importorskip(library)
    arguments = [str(tmp_path)] * ("[MODEL]" in path.read_text())  # whose default would train for minutes on a CPU
    for each in (build("qwen3"), tokenizer()) if arguments else ():
        each.save_pretrained(tmp_path)
    arguments += [str(tmp_path), "8", "2"] * (path.stem == "train_draft_head")
    monkeypatch.setattr("sys.argv", [str(path), *arguments])
    caplog.set_level(logging.DEBUG, "hf_fastdecode")
    runpy.run_path(str(path))
    assert capsys.readouterr().out.strip()
    logged = [each.getMessage() for each in caplog.records if each.name == "hf_fastdecode"]
    logged = [each for each in logged if "waiting for Triton" not in each]
    assert bool(logged) == ("fd.patch(" in path.read_text())
    assert all("yes, the forward was replayed" in each for each in logged), logged
