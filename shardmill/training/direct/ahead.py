"""Reading ahead on a thread."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")


def ahead(items: Iterator[_Item], count: int) -> Iterator[_Item]:
    """The same items, none of which is None, with up to `count` made before they are asked for."""
    pool, is_finished = ThreadPoolExecutor(1, "shardmill-read"), False
    try:
        pending = deque(pool.submit(next, items, None) for _ in range(count))
        while (item := pending.popleft().result()) is not None:
            pending.append(pool.submit(next, items, None))
            yield item
        is_finished = True
    finally:
        # The garbage collector may end an abandoned loop on the very thread that it would wait for.
        pool.shutdown(wait=is_finished, cancel_futures=True)
