"""A step's results, which travel to the host while the device runs the next forward."""

import torch


class Readback:
    """A copy in pinned memory. Work that is queued after it is not waited for."""

    def __init__(self, values: torch.Tensor) -> None:
        self._copy = values.to("cpu", non_blocking=values.is_cuda, copy=True, memory_format=torch.contiguous_format)
        # The streams and events of `torch.cuda` are written in Python, and take several times as long.
        self._arrival = torch.accelerator.current_stream(values.get_device()).record_event() if values.is_cuda else None

    def wait(self) -> torch.Tensor:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._copy
