"""Draws speed.svg and step.svg from the data in results/. It needs matplotlib."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

HERE = Path(__file__).parent
COLOURS = {"stock": "#888888", "vllm": "#cc79a7", "flashinfer": "#009e73", "our": "#0072b2"}
LABELS = {"stock": "stock", "vllm": "vLLM", "flashinfer": "FlashInfer", "our": "patched"}
PLOTTED = {
    "llama-1b/chat-1": "Llama-3.2-1B, chat, batch 1",
    "llama-1b/chat-32": "Llama-3.2-1B, chat, batch 32",
    "llama-1b/ragged-prompts": "Llama-3.2-1B, 64 prompts of mixed lengths",
    "llama-1b/trie-beams": "Llama-3.2-1B, beams through a million items",
    "llama-8b/chat-1": "Llama-3.1-8B, chat",
    "qwen3.5-2b/chat-1": "Qwen3.5-2B, a hybrid",
    "gemma4-e2b/chat-1": "Gemma 4 E2B",
    "qwen3-vl-2b/image": "Qwen3-VL-2B, with an image",
    "nllb-600m/beams": "NLLB, 4 beams",
    "whisper-small/pipeline": "Whisper's pipeline, 5 beams",
}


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
    rows = [next(row for row in rows if row["job"] == job) for job in PLOTTED]
    for offset, name in ((-0.2, "stock"), (0.2, "our")):
        places, times = [place + offset for place in range(len(rows))], [row[f"{name}_ms"] / 1e3 for row in rows]
        bars = axes.barh(places, times, 0.4, color=COLOURS[name], label=LABELS[name])
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    axes.set_yticks(range(len(rows)), list(PLOTTED.values()))
    axes.invert_yaxis()
    axes.set(xlabel="seconds a call")


def save(figure, measured, name):
    figure.suptitle(f"{measured['environment']['device']}. Lower is better.")
    figure.savefig(HERE / name, metadata={"Date": None, "Creator": None})


def main():
    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "", "legend.frameon": False})
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    step, jobs = results("step"), results("headline")
    figure, panels = plt.subplots(1, 2, sharey=True, figsize=(8.5, 3.2), layout="constrained")
    for axes, top_k in zip(panels, (50, 0), strict=True):
        draw_step(axes, step["results"], top_k)
    panels[0].set_ylabel("GPU microseconds, 128,256 tokens")
    panels[1].legend(loc="upper left")
    save(figure, step, "step.svg")

    figure, axes = plt.subplots(figsize=(8.5, 3.6), layout="constrained")
    draw_jobs(axes, jobs["results"])
    axes.legend(loc="upper right")
    save(figure, jobs, "speed.svg")


if __name__ == "__main__":
    main()
