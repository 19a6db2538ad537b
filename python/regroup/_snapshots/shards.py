"""DTensors, as FSDP2 and tensor parallelism make them. A snapshot holds each rank's shard, and where it belongs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

Description = dict[str, Any]
#: The start and the end in each dimension.
Box = list[tuple[int, int]]


class Unfit(Exception):
    """A shard cannot be put where it is wanted."""


def _placement(placement: Any) -> object:
    kind = type(placement).__name__
    return placement.dim if kind == "Shard" else "all" if kind == "Replicate" else repr(placement)


def describe(tensor: Any) -> Description:
    mesh = tensor.device_mesh
    return {
        "shape": list(tensor.shape),
        "stride": list(tensor.stride()),
        "placements": [_placement(each) for each in tensor.placements],
        "mesh": [mesh.size(dimension) for dimension in range(mesh.ndim)],
        "names": list(getattr(mesh, "mesh_dim_names", None) or ()),
        "coordinate": list(mesh.get_coordinate() or ()),
    }


def _box(shard: Description) -> Box:
    """The shard's place in the whole. DTensor cuts as `torch.chunk` does."""
    box = [(0, size) for size in shard["shape"]]
    for placement, count, index in zip(shard["placements"], shard["mesh"], shard["coordinate"]):
        if isinstance(placement, int):
            start, end = box[placement]
            chunk = -(-(end - start) // count)
            box[placement] = (min(end, start + chunk * index), min(end, start + chunk * (index + 1)))
        elif placement != "all":
            raise Unfit(f"its placement {placement} cannot be cut anew")
    return box


def _within(tensor: Any, outer: Box, inner: Box) -> Any:
    return tensor[tuple(slice(start - base, end - base) for (base, _), (start, end) in zip(outer, inner))]


def assemble(box: Box, dtype: Any, pieces: Iterable[tuple[Description, Callable[[], Any]]]) -> Any:
    """Fills a box of the whole tensor from the ranks' shards. It reads only those that reach into it."""
    result = sys.modules["torch"].empty([end - start for start, end in box], dtype=dtype)
    seen, filled = set(), 0
    for shard, read in pieces:
        theirs = _box(shard)
        common = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(box, theirs)]
        if tuple(common) not in seen and all(start < end for start, end in common):
            seen.add(tuple(common))
            filled += _within(result, box, common).copy_(_within(read(), theirs, common)).numel()
    if filled != result.numel():
        raise Unfit("some of its shards are missing")
    return result


def whole(shard: Description) -> Box:
    return [(0, size) for size in shard["shape"]]


class Meshes:
    """Turns stored shards into DTensors, on the meshes of the job's live ones."""

    def __init__(self, live: Sequence[Any]) -> None:
        self._live = [(describe(tensor), tensor) for tensor in live]

    def _model_for(self, stored: Description, keys: Sequence[str]) -> tuple[Description, Any]:
        for more in (["shape"], []):
            for shard, tensor in self._live:
                if all(shard[key] == stored[key] for key in (*keys, *more)):
                    return shard, tensor
        raise Unfit(f"it was sharded as {stored['placements']} over {stored['mesh']} ranks, and no parameter is now")

    def box_for(self, stored: Description) -> Box:
        """Which part of the stored tensor this rank has now."""
        shard, _ = self._model_for(stored, ("placements", "names"))
        return _box({**shard, "shape": stored["shape"]})

    def wrap(self, local: Any, stored: Description, resized: bool) -> Any:
        _, model = self._model_for(stored, ("placements", "names", *(() if resized else ("mesh", "coordinate"))))
        shape, stride = sys.modules["torch"].Size(stored["shape"]), tuple(stored["stride"])
        on_device = local.to(model._local_tensor.device)
        return type(model).from_local(
            on_device, model.device_mesh, model.placements, run_check=False, shape=shape, stride=stride
        )
