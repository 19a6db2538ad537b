"""
Turns state into the bytes of a snapshot's parts. Only the structure is pickled: tensors stay where they are, raw.

A rank's own part is `MAGIC`, the length of a JSON header in 8 bytes, the header, and its data. The shared slices, one
after the other, are the data that all ranks have alike.
"""

from __future__ import annotations

import io
import json
import pickle
import sys
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from . import shards, tensors

MAGIC = b"regroup-snapshot"
VERSION = 1


class Unpicklable(TypeError):
    pass


class Segment(NamedTuple):
    """Some bytes of a part: a buffer, or a range of the memory of a dense tensor."""

    source: Any
    start: int
    size: int


class Image(NamedTuple):
    own: list[Segment]
    shared: list[Segment]
    #: Differs among ranks whose shared state is not the same after all.
    fingerprint: str


def tensor_at(index: int) -> Any:
    """Stands in a pickle for a tensor of the header's table. The reader puts its own function in its place."""
    raise pickle.UnpicklingError(f"tensor {index} of a snapshot can be read only by regroup.load")


class _Pickler(pickle.Pickler):
    def __init__(self, table: _Table) -> None:
        self.file = io.BytesIO()
        self.buffers: list[pickle.PickleBuffer] = []
        self._table = table
        super().__init__(self.file, 5, buffer_callback=self.buffers.append)

    def reducer_override(self, value: Any) -> Any:
        index = self._table.add(value)
        return NotImplemented if index is None else (tensor_at, (index,))


class _Table:
    """The state's tensors, each once however often it occurs."""

    def __init__(self) -> None:
        self.rows: list[dict[str, Any]] = []
        self.tensors: list[Any] = []
        self._torch: Any = sys.modules.get("torch")
        self._known: dict[object, int] = {}

    def add(self, value: object) -> int | None:
        if self._torch is None or not isinstance(value, self._torch.Tensor):
            return None
        local = tensors.local(value)
        if not tensors.is_plain(local):
            return None
        dense = tensors.dense(local)
        key = (dense.data_ptr() or id(dense), dense.device, dense.dtype, dense.shape, dense.stride(), type(value))
        if key not in self._known:
            self._known[key] = len(self.rows)
            row = {"dtype": str(dense.dtype)[6:], "shape": dense.shape, "stride": dense.stride()}
            self.rows.append({**row, "device": dense.device.type, "size": tensors.size_of(dense)})
            if local is not value:
                self.rows[-1]["shard"] = shards.describe(value)
            self.tensors.append(dense)
        return self._known[key]


def size_of(segments: Iterable[Segment]) -> int:
    return sum(segment.size for segment in segments)


def _cut(segments: list[Segment], index: int, count: int) -> list[Segment]:
    total = size_of(segments)
    first, last = total * index // count, total * (index + 1) // count
    kept, offset = [], 0
    for source, _, size in segments:
        start, end = max(first - offset, 0), min(last - offset, size)
        if start < end:
            kept.append(Segment(source, start, end - start))
        offset += size
    return kept


def make_image(values: Mapping[str, object], replicated: Mapping[int, int], index: int, count: int) -> Image:
    """`replicated` gives, by its address, the place of each tensor that all ranks have alike."""
    table = _Table()
    own: list[Segment] = []
    own_size = 0

    def append(source: Any, size: int) -> list[int]:
        nonlocal own_size
        own.append(Segment(source, 0, size))
        own_size += size
        return [own_size - size, size]

    entries = {}
    for name, value in values.items():
        pickler = _Pickler(table)
        try:
            pickler.dump(value)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise Unpicklable(f"the state of {name!r} cannot be snapshotted: {error}") from error
        buffers = [pickler.file.getbuffer(), *(buffer.raw() for buffer in pickler.buffers)]
        entries[name] = [append(buffer, buffer.nbytes) for buffer in buffers]

    shared: list[Segment] = []
    shared_size = fingerprint = 0
    # Large tensors lie together, so that they can be copied in one call, which lets go of the GIL only once.
    for row, tensor in sorted(
        zip(table.rows, table.tensors),
        key=lambda pair: (pair[0]["size"] >= tensors.LARGE, replicated.get(pair[1].data_ptr(), -1)),
    ):
        size = row["size"]
        if tensor.data_ptr() in replicated and "shard" not in row:
            row["shared"], row["offset"] = True, shared_size
            shared.append(Segment(tensor, 0, size))
            shared_size += size
            fingerprint = zlib.crc32(size.to_bytes(8, "little") + tensors.sample(tensor), fingerprint)
        else:
            row["offset"], _ = append(tensor, size)

    header = json.dumps({"version": VERSION, "entries": entries, "tensors": table.rows}).encode()
    head = MAGIC + len(header).to_bytes(8, "little") + header
    own.insert(0, Segment(head, 0, len(head)))
    return Image([each for each in own if each.size], _cut(shared, index, count), f"{shared_size} {fingerprint}")
