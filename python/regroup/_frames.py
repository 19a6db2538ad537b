"""Reads from a thread's frames which call of torch.distributed it is blocked in."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType

_C10D = "torch/distributed/distributed_c10d.py"

#: Functions that block in C++ themselves, and the name under which they are compared with the other ranks' calls.
COLLECTIVES = {
    name: name
    for name in "all_reduce broadcast reduce all_gather gather scatter reduce_scatter all_to_all barrier".split()
}
for _name in ("all_gather", "reduce_scatter", "all_to_all", "all_reduce"):
    for _form in ("{}_single", "{}_tensor", "{}_into_tensor", "{}_coalesced", "_{}_base"):
        COLLECTIVES[_form.format(_name)] = _name

_TRANSFERS = ("send", "recv", "monitored_barrier")
#: The parts of torch that wait for collectives which they started in C++.
_WAITING_PARTS = ("torch/autograd/", "torch/nn/parallel/", "torch/distributed/", "torch/_ops.py")
_IDLE_FILES = ("/threading.py", "/selectors.py", "/regroup/_link.py")

_call_spans: dict[tuple[CodeType, str], list[range]] = {}


def is_calling(frame: FrameType, name: str) -> bool:
    """Whether the frame is inside a call of a C function with this name, which has no frame of its own."""
    code = frame.f_code
    dis = sys.modules.get("dis")
    if name not in code.co_names or dis is None:
        return False
    if (code, name) not in _call_spans:
        if len(_call_spans) > 1000:
            _call_spans.clear()
        spans, start, previous = [], None, None
        for step in dis.get_instructions(code):
            if step.argval == name and step.opname.startswith("LOAD_") and previous != "os":
                start = step.offset
            elif start is not None and step.opname.startswith("CALL"):
                spans.append(range(start, step.offset + 1))
                start = None
            previous = step.argval if isinstance(step.argval, str) else None
        _call_spans[code, name] = spans
    return any(frame.f_lasti in span for span in _call_spans[code, name])


def is_collective(frame: FrameType) -> bool:
    return frame.f_code.co_filename.endswith(_C10D) and frame.f_code.co_name in COLLECTIVES


def classify(frame: FrameType) -> tuple[str, FrameType]:
    """
    What the thread whose innermost frame this is may be waiting for, and the frame that knows the details.

    The kinds are:
    - `call`: a blocking collective or transfer, which surely waits.
    - `init`: `init_process_group` or `new_group`, which surely waits.
    - `handle`: the `wait()` of an asynchronous operation.
    - `inside`: torch's own code, which waits if a collective is pending.
    - `idle`: a sleep or a local wait, never for another rank.
    - `other`: anything else, which can wait only on a device.
    """
    path = frame.f_code.co_filename
    if is_collective(frame) or path.endswith(_C10D) and frame.f_code.co_name in _TRANSFERS:
        return "call", frame
    # Regroup's adapters wrap torch's store, so the innermost frame may be one of theirs.
    if "torch/distributed/" in path or "/regroup/_adapters/" in path:
        outer: FrameType | None = frame
        while outer is not None:
            if outer.f_code.co_name in ("init_process_group", "new_group") and outer.f_code.co_filename.endswith(_C10D):
                return "init", outer
            outer = outer.f_back
    if is_calling(frame, "wait"):
        return "handle", frame
    if any(part in path for part in _WAITING_PARTS) or path.endswith("torch/futures/__init__.py"):
        return "inside", frame
    return "idle" if path.endswith(_IDLE_FILES) or is_calling(frame, "sleep") else "other", frame


def mark_if_new(frame: FrameType) -> bool:
    """
    Whether this call is seen for the first time: the only sign of progress on a backend without a counter.

    Keeping the frame would keep its tensors, and its address is reused. So it is marked, in a flag meant for debuggers.
    """
    new, frame.f_trace_lines = frame.f_trace_lines, False
    return new


def is_joining(frame: FrameType | None) -> bool:
    """Whether the thread only waits for another, as in a script that trains on a thread of its own."""
    while frame is not None and frame.f_code.co_filename.endswith(("/threading.py", "/futures/_base.py")):
        if frame.f_code.co_name in ("join", "_shutdown", "result"):
            return True
        frame = frame.f_back
    return False


def innermost_local(frame: FrameType | None, up_to: FrameType, name: str) -> object:
    """The innermost value of a local variable. `env://` fills in the world size only in torch's inner frames."""
    while frame is not None:
        if name in frame.f_locals:
            return frame.f_locals[name]
        frame = None if frame is up_to else frame.f_back
    return None
