"""What `last_run` returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Run:
    """What one patched `generate()` used, and why."""

    loop: str  # "fused" or "stock"
    backend: str  # "triton" or "torch"
    cuda_graph: bool = False
    shared_cache: bool = False
    fused: tuple[str, ...] = ()  # class names of the processors that ran inside kernels
    unfused: tuple[str, ...] = ()  # and of those that ran their own code
    reasons: tuple[str, ...] = ()  # one sentence per fast path not taken

    def __str__(self) -> str:
        lines = {
            "loop": self.loop,
            "backend": self.backend,
            "cuda_graph": self.cuda_graph,
            "shared_cache": self.shared_cache,
            "fused": ", ".join(self.fused) or "none",
            "unfused": ", ".join(self.unfused) or "none",
            "reasons": f"\n{'':14}".join(self.reasons) or "none",
        }
        return "\n".join(f"{name + ':':14}{value}" for name, value in lines.items())
