"""Turns the ABI headers into the C source of the cffi module. CMake runs this and compiles it."""

import hashlib
import re
import sys
from pathlib import Path

import cffi

FOLDER = Path(__file__).parent / "csrc/include"
HEADERS = [FOLDER / name for name in ("moe_devices.h", "moe_blocks.h", "moe.h")]


def declarations(header: str) -> str:
    """Strips the guards and includes, which cffi cannot parse; it does read numeric defines."""
    header = re.sub(r"#ifdef __cplusplus\n.*?#endif\n", "", header, flags=re.DOTALL)
    return re.sub(r"^#(?!define \w+ \d+$).*$", "", header, flags=re.MULTILINE)


def main(target: str) -> None:
    header = "".join(path.read_text(encoding="utf-8") for path in HEADERS)
    # Lets a checkout notice that the installed module was built from another header.
    digest = hashlib.sha256(header.encode()).hexdigest()
    builder = cffi.FFI()
    builder.cdef(declarations(header) + "static const char *const MOE_HEADER_DIGEST;")
    builder.set_source(
        "_moe_sdk_native",
        f'#include "moe.h"\nstatic const char *const MOE_HEADER_DIGEST = "{digest}";',
    )
    builder.emit_c_code(target)


if __name__ == "__main__":
    main(sys.argv[1])
