import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.io.storage import files
from tests.gcs import gcs, gcs_emulator  # noqa: F401
from tests.sources.reading import read, write
from tests.sources.test_csv import CLEAN, zipped
from tests.sources.test_folders import picture, write_tfds


def test_every_format_reads_the_same_from_a_bucket(tmp_path, gcs):  # noqa: F811
    np.save(tmp_path / "a.npy", np.asfortranarray(np.arange(60).reshape(20, 3)))
    np.savez(tmp_path / "a.npz", x=np.arange(20))
    pq.write_table(pa.table({"x": range(20)}), tmp_path / "a.parquet", row_group_size=5)
    write(tmp_path / "a.csv", CLEAN)
    write(tmp_path / "a.zip", zipped(a=CLEAN))
    write(tmp_path / "a.jsonl", '{"x": 1}\n' * 20)
    write(tmp_path / "a.txt", "a line\n" * 20)
    write(tmp_path / "photos/cat/a.png", picture(0))
    write_tfds(tmp_path / "tfds")
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        files.write_bytes(f"{gcs.root}/{path.relative_to(tmp_path)}", path.read_bytes())
    for path in tmp_path.iterdir():
        assert read(f"{gcs.root}/{path.name}", piece_bytes=50) == read(path, piece_bytes=50)
