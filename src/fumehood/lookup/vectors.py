"""The passages' vectors, in the owner's memory: a bit for each dimension to sift by, and a byte to rank by."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fumehood.errors import LookupFailed

Vector = NDArray[np.int8]
_MOST_BYTES = 1 << 30  # about two million passages
_PATH_BYTES = 150  # beside its characters
_SIFTED = 2000


def quantised(vector: NDArray[np.float32]) -> Vector:
    whole: Vector = np.round(vector * (127 / max(float(np.abs(vector).max()), 1e-9))).astype(np.int8)
    return whole


def _signs(vectors: Vector) -> NDArray[np.uint64]:
    packed = np.packbits(vectors > 0, axis=1)
    return np.pad(packed, ((0, 0), (0, -packed.shape[1] % 8))).view(np.uint64)


class Vectors:
    """Rows are in the order of the passages' numbers."""

    def __init__(self, dimensions: int) -> None:
        self.last = 0  # the highest number so far
        self.removals = 0
        self._size = 0
        self._numbers = np.zeros(0, np.int64)
        self._files = np.zeros(0, np.int32)  # -1 once removed
        self._values = np.zeros((0, dimensions), np.int8)
        self._signs = _signs(self._values).T  # a row for each 64 dimensions, which is quickest to scan
        self._paths: dict[str, int] = {}
        self._path_bytes = 0

    def add(self, numbers: Sequence[int], paths: Sequence[str], values: Vector) -> None:
        if self._size + len(numbers) > len(self._numbers):
            self._make_room(len(numbers))
        self._path_bytes += sum(len(path) + _PATH_BYTES for path in set(paths) if path not in self._paths)
        if self._path_bytes + (self._size + len(numbers)) * values.shape[1] > _MOST_BYTES:
            raise LookupFailed(
                'the vectors would pass their limit of 1 GiB; use mode "keyword", or ignore more files'
            )
        rows = slice(self._size, self._size + len(numbers))
        self._numbers[rows], self._values[rows], self._signs[:, rows] = numbers, values, _signs(values).T
        self._files[rows] = [self._paths.setdefault(path, len(self._paths)) for path in paths]
        self._size, self.last = rows.stop, numbers[-1]

    def _make_room(self, more: int) -> None:
        kept = np.flatnonzero(self._files[: self._size] >= 0)
        self._size, spare = len(kept), (0, more + len(kept) // 2)
        self._numbers, self._files = np.pad(self._numbers[kept], spare), np.pad(self._files[kept], spare)
        self._values = np.pad(self._values[kept], (spare, (0, 0)))
        self._signs = np.ascontiguousarray(np.pad(self._signs[:, kept], ((0, 0), spare)))

    def remove(self, spans: Sequence[tuple[int, int]]) -> None:
        for span in spans:
            start, stop = np.searchsorted(self._numbers[: self._size], span)
            self._files[start:stop] = -1
        self.removals += len(spans)

    def nearest(self, query: Vector, within: str, limit: int) -> list[int]:
        """By cosine, among the passages in the file or the folder `within`."""
        files = self._files[: self._size]
        if within:
            folder = f"{within}/"
            inside = [path.startswith(folder) or path == within for path in self._paths]
            rows = np.flatnonzero(np.array([*inside, False])[files])
        else:
            rows = np.flatnonzero(files >= 0)
        if len(rows) > _SIFTED:
            distances = np.zeros(self._size, np.int32)
            for column, word in zip(self._signs, _signs(query[None])[0], strict=True):
                distances += np.bitwise_count(column[: self._size] ^ word)
            rows = np.sort(rows[np.argpartition(distances[rows], _SIFTED)[:_SIFTED]])
        values = self._values[rows].astype(np.float32)
        lengths = np.sqrt(np.einsum("ij,ij->i", values, values)) + 1e-9
        closeness = np.einsum("ij,j->i", values, query.astype(np.float32)) / lengths
        return [int(number) for number in self._numbers[rows[np.argsort(-closeness, kind="stable")[:limit]]]]
