"""Between NumPy and the list columns that tfx-bsl works in, without copies."""

import numpy as np
import pyarrow as pa


def list_batch(columns: dict[str, np.ndarray]) -> pa.RecordBatch:
    """Turn each array's rows into lists."""
    lists = {}
    for name, values in columns.items():
        width = 1 if values.ndim == 1 else values.shape[1]
        offsets = np.arange(len(values) + 1) * width
        lists[name] = pa.LargeListArray.from_arrays(offsets, values.ravel())
    return pa.record_batch(lists)
