"""Draws speed.svg from the data in results/. It needs matplotlib."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

HERE = Path(__file__).parent
COLOURS = {"stock": "#888888", "vllm": "#cc79a7", "flashinfer": "#009e73", "our": "#0072b2"}
LABELS = {"stock": "stock", "vllm": "vLLM", "flashinfer": "FlashInfer", "our": "patched"}
PLOTTED = ("llama-1b/chat", "llama-1b/ragged-prompts", "llama-8b/chat-1", "qwen3.5", "gemma4-e2b/chat-1", "qwen3-30b")
PLOTTED += ("gpt-oss-20b/chat-1", "qwen3-vl", "nllb", "whisper-small/pipeline")


def results(suite):
    return json.loads((HERE / "results" / f"{suite}.json").read_text())


def draw_step(axes, rows, top_k):
    wanted = {"logits": "real", "vocab": 128256, "top_k": top_k, "top_p": 0.9}
    rows = [row for row in rows if wanted.items() <= row.items()]
    batches = [row["batch"] for row in rows]
    for name in ("stock", "vllm", "flashinfer", "our"):
        routes = [name, "cake"] if name == "flashinfer" else [name]
        times = [min(filter(None, (row[f"{route}_gpu_us"] for route in routes))) for row in rows]
        axes.loglog(batches, times, "o-", color=COLOURS[name], label=LABELS[name])
    axes.set_xticks(batches, batches)
    axes.minorticks_off()
    axes.set(title=f"One sampling step, {f'top-k {top_k} and ' if top_k else ''}top-p 0.9", xlabel="batch")


def draw_jobs(axes, rows):
    rows = [row for row in rows if row["job"].startswith(PLOTTED)]
    for offset, name in ((-0.2, "stock"), (0.2, "our")):
        places, times = [place + offset for place in range(len(rows))], [row[f"{name}_ms"] / 1e3 for row in rows]
        bars = axes.barh(places, times, 0.4, color=COLOURS[name], label=LABELS[name])
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    axes.set_yticks(range(len(rows)), [row["job"] for row in rows])
    axes.invert_yaxis()
    axes.set(title="All of generate()", xlabel="seconds a call")


def main():
    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "", "legend.frameon": False})
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    figure = plt.figure(figsize=(8.5, 7.5), layout="constrained")
    upper, lower = figure.subfigures(2, height_ratios=(2, 3))
    step, panels = results("step"), upper.subplots(1, 2, sharey=True)
    for axes, top_k in zip(panels, (50, 0), strict=True):
        draw_step(axes, step["results"], top_k)
    panels[0].set_ylabel("GPU microseconds, 128,256 tokens")
    panels[1].legend(loc="upper left")
    axes = lower.subplots()
    draw_jobs(axes, results("jobs")["results"])
    axes.legend(loc="upper right")
    figure.suptitle(f"{step['environment']['device']}. Lower is better.")
    figure.savefig(HERE / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
