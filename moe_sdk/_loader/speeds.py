"""Times the memory and the disk that a planned model would use, and forecasts its speed."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from moe_sdk._base.errors import ModelFileError
from moe_sdk._checkpoints import hub_client
from moe_sdk._compiler.binding import Program
from moe_sdk._native.engine import Engine
from moe_sdk._planner.forecast import Forecast, forecast, missed_share, traffic_of
from moe_sdk._planner.plan import Plan

_log = logging.getLogger(__name__)

# More than any desktop CPU's cache.
_TIMED_BYTES = 256 << 20
_LEAST_TIMED_BYTES = 1 << 20
_SAMPLE_FILE_MIB = 160


@contextmanager
def _file_to_time(program: Program) -> Iterator[Path]:
    """The model's largest, or a stand-in on the disk that it would be downloaded to."""
    held = [program.sidecar] if program.sidecar else [*filter(Path.exists, program.files)]
    if held:
        yield max(held, key=lambda path: path.stat().st_size)
        return
    hub_client.cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=hub_client.cache_folder(), prefix=".") as folder:
        with (path := Path(folder, "sample")).open("wb") as file:
            for _ in range(_SAMPLE_FILE_MIB):
                file.write(os.urandom(1 << 20))  # a file system may compress anything else
            file.flush()
            os.fsync(file.fileno())
        yield path


async def _disk_seconds(engine: Engine, program: Program, plan: Plan) -> float:
    has_room = plan.dense_bytes + plan.expert_bytes < plan.hardware.available_bytes
    with _file_to_time(program) as path:
        return await engine.time_reads(path, direct=plan.io == "direct" or not has_room)


async def measure_forecast(
    engine: Engine, program: Program, plan: Plan, *, state_bytes: int
) -> Forecast | None:
    """It blocks while it writes a stand-in file, so it is only for the command."""
    traffic = traffic_of(program)
    # A model that fits in a cache is read from there.
    size = min(
        _TIMED_BYTES, plan.dense_bytes + plan.expert_bytes, plan.hardware.available_bytes // 4
    )
    seconds = await engine.time_formats(traffic.formats, max(size, _LEAST_TIMED_BYTES))
    memory = dict(zip(traffic.formats, seconds, strict=True))
    try:
        disk = await _disk_seconds(engine, program, plan) if missed_share(plan) else None
    except (OSError, ModelFileError) as error:
        _log.warning("there is no forecast, since the disk cannot be timed: %s", error)
        return None
    return forecast(
        plan, traffic, state_bytes=state_bytes, memory_seconds=memory, disk_seconds=disk
    )
