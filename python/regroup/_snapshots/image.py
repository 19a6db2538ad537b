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
from .tensors import Extent, Extents

MAGIC = b"regroup-snapshot"
VERSION = 1


class Unpicklable(TypeError):
    pass


class Segment(NamedTuple):
    """Some bytes of a part. Those on a CUDA device have no `memory`."""

    size: int
    memory: memoryview | None
    tensor: Any = None
    extent: Extent | None = None
    #: Where in the tensor they begin.
    start: int = 0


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

    def __init__(self, extents: Extents) -> None:
        #: Each tensor, its extent, and the end of its row if it is a shard.
        self.items: list[tuple[Any, Extent, str]] = []
        self._extents = extents
        self._tensor: Any = getattr(sys.modules.get("torch"), "Tensor", ())
        self._known: dict[object, int] = {}

    def add(self, value: object) -> int | None:
        if not isinstance(value, self._tensor):
            return None
        local = tensors.local(value)
        if not tensors.is_plain(local):
            return None
        tensor, extent = self._extents.of(local)
        shard = "" if local is value else f', "shard": {json.dumps(shards.describe(value))}'
        # Tensors with no elements all have one address.
        index = self._known.setdefault((extent, shard) if extent.size else len(self.items), len(self.items))
        if index == len(self.items):
            self.items.append((tensor, extent, shard))
        return index


def size_of(segments: Iterable[Segment]) -> int:
    return sum(segment.size for segment in segments)


def _cut(segments: list[Segment], index: int, count: int) -> list[Segment]:
    total = size_of(segments)
    first, last = total * index // count, total * (index + 1) // count
    kept, offset = [], 0
    for size, memory, tensor, extent, _ in segments:
        start, end = max(first - offset, 0), min(last - offset, size)
        if start < end:
            kept.append(Segment(end - start, memory and memory[start:end], tensor, extent, start))
        offset += size
    return kept


def make_image(
    values: Mapping[str, object], replicated: Mapping[int, int], cut: Mapping[str, int], extents: Extents
) -> Image:
    """`replicated` gives, by its address, the place of each tensor that all ranks have alike. `cut` is the slice."""
    extents.forget_unused()
    table = _Table(extents)
    own: list[Segment] = []
    shared: list[Segment] = []
    own_size = shared_size = fingerprint = 0

    entries: dict[str, list[tuple[int, int]]] = {}
    for name, value in values.items():
        pickler = _Pickler(table)
        try:
            pickler.dump(value)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise Unpicklable(f"the state of {name!r} cannot be snapshotted: {error}") from error
        entries[name] = []
        for memory in (pickler.file.getbuffer(), *(buffer.raw() for buffer in pickler.buffers)):
            entries[name].append((own_size, memory.nbytes))
            own.append(Segment(memory.nbytes, memory))
            own_size += memory.nbytes

    rows = [""] * len(table.items)
    # Large tensors lie together, so that they can be copied in one call, which lets go of the GIL only once.
    places = [
        (it.size >= tensors.LARGE, -1 if shard else replicated.get(it.address, -1), index)
        for index, (_, it, shard) in enumerate(table.items)
    ]
    for _, place, index in sorted(places):
        tensor, extent, shard = table.items[index]
        segment = Segment(extent.size, extent.memory, tensor, extent)
        if place >= 0:
            rows[index] = f'{extent.row}, "shared": true, "offset": {shared_size}}}'
            shared.append(segment)
            shared_size += extent.size
            fingerprint = zlib.crc32(extent.sample(), (fingerprint + extent.size) % 2**32)
        else:
            rows[index] = f'{extent.row}{shard}, "offset": {own_size}}}'
            own.append(segment)
            own_size += extent.size

    header = f'{{"version": {VERSION}, "entries": {json.dumps(entries)}, "tensors": [{", ".join(rows)}]}}'.encode()
    head = MAGIC + len(header).to_bytes(8, "little") + header
    own = [Segment(len(head), memoryview(head)), *(each for each in own if each.size)]
    return Image(own, _cut(shared, cut["index"], cut["of"]), f"{shared_size} {fingerprint}")
