"""A dataset's records as columns."""

import numpy as np

from shardmill.core.columns import Column
from shardmill.core.errors import DataError
from shardmill.core.kernels.compiler import Bytes
from shardmill.io.formats.tfrecord.decoder import ExampleDecoder
from shardmill.io.formats.tfrecord.features import Feature, Slot
from shardmill.io.formats.tfrecord.framing import FOOTER, HEADER
from shardmill.training.direct.records import Records
from shardmill.training.epochs.selection import Selection


class Decoder:
    """Decodes some features of records that lie end to end. It serves one thread."""

    def __init__(self, selection: Selection, features: dict[str, Feature]) -> None:
        types = {name: feature.type for name, feature in features.items()}
        raw = {name for name, feature in features.items() if feature.encoding == "raw"}
        self._parser = ExampleDecoder(types, known=selection.manifest.features, raw=raw)
        self._features, self._folder, self._layout = features, selection.folder, selection.layout

    def decode(self, records: Records) -> dict[str, Column]:
        data = records.data[records.starts[0] : records.stops[-1]]
        layout, sizes = self._layout, records.stops - records.starts
        if layout and (sizes == layout.record_bytes - HEADER - FOOTER).all():
            rows, slots = data.reshape(len(records), -1), layout.slots
            return {name: _cut(rows, one, slots[name]) for name, one in self._features.items()}
        first = records.starts[0]
        columns, faults = self._parser.decode(data, records.starts - first, records.stops - first)
        for cause, detail in faults.values():
            raise DataError(f"a record of {self._folder} belies its manifest: {cause}: {detail}")
        return columns


def _cut(rows: Bytes, feature: Feature, slot: Slot) -> Column:
    """One feature of constant-length records, which need no parsing."""
    start, width = slot.offset - HEADER, feature.type.width
    stored = rows[:, start : start + width * slot.value_bytes]
    if feature.encoding == "int64_list":
        digits = stored.reshape(len(rows), width, slot.value_bytes) & 0x7F
        values = np.zeros((len(rows), width), np.int64)
        for place in range(slot.value_bytes):
            values |= digits[:, :, place].astype(np.int64) << 7 * place
        values = values.astype(feature.dtype, copy=False)
    else:
        values = stored.view(feature.dtype).copy()
    return Column(feature.dtype, values.reshape(len(rows), *feature.type.item_shape))
