"""shardmill's documented split rule, written again on the `xxhash` package.

With it the peers put every row in the same split as shardmill, so outputs compare row for row.
"""

import numpy as np
from xxhash import xxh64_intdigest

from benchmarks.workloads import FRACTIONS

SPLITS = sorted(FRACTIONS)
_BOUNDS = np.cumsum([FRACTIONS[name] for name in SPLITS])[:-1]
_ROWS_IN_CACHE = 2_000


def split_masks(keys: np.ndarray) -> dict[str, np.ndarray]:
    """Which rows each split gets, given one number or one vector a row."""
    keys = keys[:, None] if keys.ndim == 1 else keys
    hashes = np.empty(len(keys), np.uint64)
    for start in range(0, len(keys), _ROWS_IN_CACHE):
        hashes[start : start + _ROWS_IN_CACHE] = _hash_rows(keys[start : start + _ROWS_IN_CACHE])
    return masks_of(hashes)


def masks_of(hashes: np.ndarray) -> dict[str, np.ndarray]:
    chosen = np.searchsorted(_BOUNDS, hashes / 2.0**64, side="right")
    return {name: chosen == index for index, name in enumerate(SPLITS)}


def _hash_rows(keys: np.ndarray) -> np.ndarray:
    rows, width = keys.shape
    canonical = np.empty((rows, 1 + width), "<f8")
    canonical.view("<u8")[:, 0] = width
    np.add(keys, 0.0, out=canonical[:, 1:])  # Adding zero turns -0 into 0.
    messages = canonical.view(f"V{8 * (1 + width)}").ravel().tolist()
    return np.fromiter(map(xxh64_intdigest, messages), np.uint64, rows)
