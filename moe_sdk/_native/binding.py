"""The cffi module, its errors as exceptions, and the ownership of its handles."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from moe_sdk._base import errors

_CHECKOUT = Path(__file__).parents[2]

try:
    import _moe_sdk_native
    from _moe_sdk_native import ffi, lib
except ModuleNotFoundError as error:
    raise ImportError(
        f"moe_sdk was imported from {_CHECKOUT}, but its native core is not installed in this "
        "environment; run `pip install .` in the source folder"
    ) from error

__all__ = ["CORE_FILE", "call", "create", "error_from", "ffi", "fields_of", "lib"]

CORE_FILE = Path(_moe_sdk_native.__file__)


def _refuse_stale_core() -> None:
    """A checkout runs on the installed core, which an edit of the ABI may have outdated."""
    headers = sorted(_CHECKOUT.glob("csrc/include/*.h"), reverse=True)
    if headers:
        text = "".join(header.read_text(encoding="utf-8") for header in headers)
        digest = hashlib.sha256(text.encode()).hexdigest()
        if digest.encode() != ffi.string(lib.MOE_HEADER_DIGEST):
            raise ImportError(
                f"the installed native core was built from other sources than those in "
                f"{_CHECKOUT}; run `pip install .` there again"
            )


_refuse_stale_core()

_EXCEPTIONS: dict[int, type[Exception]] = {
    lib.MOE_BAD_ARGUMENT: ValueError,
    lib.MOE_BAD_FILE: errors.ModelFileError,
    lib.MOE_UNSUPPORTED: errors.UnsupportedModelError,
    lib.MOE_OUT_OF_MEMORY: errors.MemoryBudgetError,
    lib.MOE_NOT_FINITE: errors.NumericError,
    lib.MOE_BACKEND_FAILED: errors.BackendError,
}


def error_from(status: int, message: Any) -> Exception:
    return _EXCEPTIONS[status](ffi.string(message.text).decode(errors="replace"))


def fields_of(struct: Any) -> dict[str, Any]:
    """For a structure of numbers, text and messages."""

    def plain(value: Any) -> Any:
        if isinstance(value, int | float):
            return value
        return ffi.string(getattr(value, "text", value)).decode(errors="replace")

    return {name: plain(getattr(struct, name)) for name in dir(struct)}


def call(function: Callable[..., int], *arguments: Any) -> None:
    """Calls a function whose last parameter takes an error message."""
    message = ffi.new("moe_message *")
    if status := function(*arguments, message):
        raise error_from(status, message)


def create(kind: str, function: Callable[..., int], *arguments: Any) -> Any:
    """Makes a `moe_<kind>`, which is released when dropped or by `ffi.release`."""
    slot = ffi.new(f"moe_{kind} **")
    call(function, *arguments, slot)
    release = getattr(lib, f"moe_{kind}_release")
    owner, current_process = os.getpid(), os.getpid

    def release_if_owner(handle: Any) -> None:
        # A forked child has the core's locks but none of its threads.
        if current_process() == owner:
            release(handle)

    return ffi.gc(slot[0], release_if_owner)
