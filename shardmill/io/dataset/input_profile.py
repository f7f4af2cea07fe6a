"""A small profile of the inputs of the rows that a run wrote. It is a stored format.

Each partition has its own in the manifest. A fit keeps that of the run that made it, which stays
when the partition is replaced or dropped.
"""

from typing import Literal

from pydantic import BaseModel, ValidationError

from shardmill.core import locations
from shardmill.core.errors import DataError
from shardmill.io.storage import files

_FILE = "profile.json"


class ColumnProfile(BaseModel):
    missing: float  # The share of rows that are missing, empty or not finite.
    of: Literal["values", "lengths"] = "values"  # What `mean` and `std` describe.
    mean: float | None = None  # None for times, and where there is no finite value.
    std: float | None = None


class InputProfile(BaseModel):
    rows: int
    dropped: float  # The share of the rows read that were filtered or rejected.
    columns: dict[str, ColumnProfile]
    unseen: dict[str, float]  # The share of rows that met a key absent from the fit, by expression.

    @classmethod
    def of_fit(cls, folder: str) -> "InputProfile | None":
        """The profile in a folder of fitted state. An older fit has none."""
        path = locations.join(folder, _FILE)
        try:
            return cls.model_validate_json(files.read_bytes(path))
        except FileNotFoundError:
            return None
        except ValidationError as error:
            raise DataError(f"{path} is damaged: {error.errors()[0]['msg']}") from None

    def save_with_fit(self, folder: str) -> None:
        files.write_bytes(locations.join(folder, _FILE), self.model_dump_json(indent=1).encode())
