"""The progress bar."""

import contextlib
import time
from collections.abc import Callable, Iterator

from tqdm.auto import tqdm


@contextlib.contextmanager
def progress_bar(rows: int, beams: int) -> Iterator[Callable[[int, int], None]]:
    """Gives a function that takes the rows that have finished and the tokens that have been made, in all."""
    start = time.perf_counter()
    with tqdm(total=rows // beams, unit="row", miniters=0) as bar:

        def show(finished: int, tokens: int) -> None:
            bar.set_postfix_str(f"{tokens / (time.perf_counter() - start):,.0f} tokens/s", refresh=False)
            bar.update(finished // beams - bar.n)

        yield show
