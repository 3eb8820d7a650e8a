"""Waits for a variant's binary, and tells the user about a long wait."""

import os
import select
import time

from triton import knobs

from ..ahead import Urgency, current_patience
from ..failures import logger
from .requests import request
from .variants import Binary, Variant, build, fetch

LONG_WAIT = 2.0  # seconds


def _wait_for_server(variant: Variant) -> None:
    patience, (ended, ending) = current_patience(), os.pipe()
    try:
        try:
            request(variant, Urgency.NEEDED, ending)
        finally:
            os.close(ending)
        poll, began = select.poll(), time.monotonic()
        poll.register(ended, select.POLLIN)
        if not patience.has_told and not poll.poll(1000 * max(LONG_WAIT - patience.waited, 0)):
            patience.has_told = True
            logger.warning(
                "hf_fastdecode is waiting for Triton to compile its kernels. They are kept on disk, in %s, so later "
                "programs start quickly.",
                knobs.cache.dir,
            )
        poll.poll()
        patience.waited += time.monotonic() - began
    finally:
        os.close(ended)


def obtain(variant: Variant) -> Binary:
    """If the server has failed, or could not start, this process compiles the variant, and raises any error."""
    if (binary := fetch(variant)) is None:
        _wait_for_server(variant)
    return binary or fetch(variant) or build(variant)
