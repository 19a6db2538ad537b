"""Reads a snapshot's parts, from the supervisor's memory or from disk. image.py has their format."""

from __future__ import annotations

import importlib
import io
import json
import os
import pickle
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import RegroupError
from . import image, shards, tensors

_MANIFEST = ".regroup-manifest.json"
_CHECKPOINT = re.compile(r"(\d{6,})-step-\d+")
_OWN = re.compile(r"rank-(\d+)\.bin")
_SLICE = re.compile(r"shared-(\d+)-of-\d+\.bin")


class Refusal(Exception):
    """The snapshot does not fit this job, and no restart would change that."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(f"{reason}. {remedy}")
        self.reason, self.remedy = reason, remedy


class Part(NamedTuple):
    name: str
    size: int
    path: str
    offset: int


def _damage(what: str) -> RegroupError:
    return RegroupError(f"the snapshot cannot be read: {what}", "CheckpointReadError")


def _numbered(parts: Iterable[Part], pattern: re.Pattern[str]) -> dict[int, Part]:
    return dict(sorted((int(match[1]), part) for part in parts if (match := pattern.fullmatch(part.name))))


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytearray, buffers: list[bytearray], tensor_at: Callable[[int], Any]) -> None:
        super().__init__(io.BytesIO(data), buffers=buffers)
        self._tensor_at = tensor_at

    def find_class(self, module: str, name: str) -> Any:
        # These two names are part of the stored format.
        is_tensor = (module, name) == ("regroup._snapshots.image", "tensor_at")
        return self._tensor_at if is_tensor else super().find_class(module, name)


class Stored:
    """One snapshot. It has the own parts of some ranks or of all."""

    def __init__(self, step: int, world_size: int, parts: list[Part], in_memory: bool = False) -> None:
        self.step, self.world_size, self.in_memory = step, world_size, in_memory
        self._own = _numbered(parts, _OWN)
        self._slices = list(_numbered(parts, _SLICE).values())
        self._files: dict[str, int] = {}
        self._headers: dict[int, dict[str, Any]] = {}

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Stored:
        given = Path(path)
        folder = given / "checkpoints" if (given / "checkpoints").is_dir() else given
        named = {int(match[1]): each for each in folder.iterdir() if (match := _CHECKPOINT.fullmatch(each.name))}
        newest_first = [named[serial] for serial in sorted(named, reverse=True)]
        for checkpoint in [given] if (given / _MANIFEST).exists() else newest_first:
            try:
                manifest = json.loads((checkpoint / _MANIFEST).read_text("utf-8-sig"))
                files = manifest["files"] if manifest.get("snapshot") else None
                parts = files and [Part(it["path"], it["size"], str(checkpoint / it["path"]), 0) for it in files]
            except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
                raise _damage(f"the manifest of {checkpoint} is damaged ({error})") from None
            if parts:
                return cls(manifest["step"], len(_numbered(parts, _OWN)), parts)
        raise FileNotFoundError(f"{given} holds no snapshot")

    def __enter__(self) -> Stored:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])

    def _fill(self, target: memoryview, part: Part, offset: int) -> None:
        if part.path not in self._files:
            # A job may have more ranks than a process may have open files.
            if len(self._files) >= 64:
                self.close()
            self._files[part.path] = os.open(part.path, os.O_RDONLY)
        while target.nbytes:
            count = os.preadv(self._files[part.path], [target], part.offset + offset)
            if count == 0:
                raise _damage(f"{part.path} is cut short")
            target, offset = target[count:], offset + count

    def _bytes(self, part: Part, offset: int, size: int) -> bytearray:
        if offset + size > part.size:
            raise _damage(f"{part.path} is cut short")
        data = bytearray(size)
        self._fill(memoryview(data), part, offset)
        return data

    def _header(self, rank: int) -> dict[str, Any]:
        if rank not in self._headers:
            part, at = self._own[rank], len(image.MAGIC)
            if part.size < at or self._bytes(part, 0, at) != image.MAGIC:
                raise Refusal(f"{part.name} is not from a Python rank, or is damaged", "Name another folder.")
            size = int.from_bytes(self._bytes(part, at, 8), "little")
            try:
                header = json.loads(self._bytes(part, at + 8, size))
            except ValueError:
                raise _damage(f"the header of {part.path} is damaged") from None
            if header["version"] > image.VERSION:
                reason = f"{part.name} has version {header['version']}, and this Regroup reads version {image.VERSION}"
                raise Refusal(reason, "Upgrade Regroup.")
            self._headers[rank] = {**header, "start": at + 8 + size}
        return self._headers[rank]

    def names(self, rank: int) -> list[str]:
        """The names in the script's state. Regroup's own begin with a dot."""
        return [name for name in self._header(rank)["entries"] if not name.startswith(".")]

    def has(self, name: str, rank: int) -> bool:
        return name in self._header(rank)["entries"]

    def _unpickle(self, name: str, rank: int, tensor_at: Callable[[int], Any]) -> Any:
        header = self._header(rank)
        data, *buffers = [
            self._bytes(self._own[rank], header["start"] + offset, size) for offset, size in header["entries"][name]
        ]
        return _Unpickler(data, buffers, tensor_at).load()

    def _rows(self, name: str, rank: int) -> list[dict[str, Any]]:
        """The table's rows for an entry's tensors, in the order in which they occur."""
        rows: list[dict[str, Any]] = []
        self._unpickle(name, rank, lambda index: rows.append(self._header(rank)["tensors"][index]))
        return rows

    def _tensor(self, row: dict[str, Any], rank: int) -> Any:
        torch = importlib.import_module("torch")
        tensor = torch.empty_strided(row["shape"], row["stride"], dtype=getattr(torch, row["dtype"]), device="cpu")
        if row["size"] != tensors.size_of(tensor):
            raise _damage(f"the header of {self._own[rank].path} is damaged")
        tensors.prefer_huge_pages(tensor)
        target = tensors.memory_of(tensor)
        if not row.get("shared"):
            self._fill(target, self._own[rank], self._header(rank)["start"] + row["offset"])
            return tensor
        offset = row["offset"]
        for part in self._slices:
            count = max(0, min(target.nbytes, part.size - offset))
            if count:
                self._fill(target[:count], part, offset)
            target, offset = target[count:], max(0, offset - part.size)
        if target.nbytes:
            raise _damage("some of its shared slices are missing")
        return tensor

    def read(
        self, name: str, rank: int, meshes: shards.Meshes | None = None, resized: bool = False, on_cpu: bool = True
    ) -> Any:
        """
        An entry as that rank had it. Shards become DTensors on `meshes`, cut anew if the job is `resized`. Without
        meshes they are put together. Unless `on_cpu`, other tensors go to the current device of their kind.
        """
        table = self._header(rank)["tensors"]
        made: dict[int, Any] = {}
        others: dict[int, list[dict[str, Any]]] = {}
        count = 0

        def pieces(place: int) -> Iterator[tuple[shards.Description, Callable[[], Any]]]:
            for other in self._own:
                if other not in others:
                    others[other] = self._rows(name, other) if self.has(name, other) else []
                for row in others[other][place : place + 1]:
                    if "shard" in row:
                        yield row["shard"], partial(self._tensor, row, other)

        def make(row: dict[str, Any]) -> Any:
            shard = row.get("shard")
            if shard is None:
                tensor = self._tensor(row, rank)
                return tensor if on_cpu else tensor.to(row["device"])
            if meshes is not None and not resized:
                return meshes.wrap(self._tensor(row, rank), shard, resized)
            box = shards.whole(shard) if meshes is None else meshes.box_for(shard)
            local = shards.assemble(box, getattr(importlib.import_module("torch"), row["dtype"]), pieces(count - 1))
            return local if meshes is None else meshes.wrap(local, shard, resized)

        def tensor_at(index: int) -> Any:
            nonlocal count
            count += 1
            if index not in made:
                made[index] = make(table[index])
            return made[index]

        try:
            return self._unpickle(name, rank, tensor_at)
        except shards.Unfit as unfit:
            raise Refusal(
                f"{name!r} does not fit: {unfit}", f"Run the job as it was, with {self.world_size} ranks."
            ) from None

    def outline(self, name: str, rank: int) -> Any:
        """An entry for comparing with another rank's. A tensor that was shared or sharded is only a word in it."""
        table = self._header(rank)["tensors"]

        def tensor_at(index: int) -> Any:
            row = table[index]
            return "alike" if row.get("shared") or "shard" in row else self._tensor(row, rank)

        return self._unpickle(name, rank, tensor_at)
