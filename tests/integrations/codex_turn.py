"""Has Codex CLI take one turn against a scripted model, and prints each reply's usage.

Run it in a network namespace of its own, with an empty folder as its argument.
"""

import dataclasses
import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

import anyio
import codex_cli_bin

from moe_sdk.integrations.server import create_app
from moe_sdk.testing import call, scripted
from tests.integrations.servers import hosting

CONFIG = """
model = "local"
model_provider = "moe"
check_for_update_on_startup = false

[model_providers.moe]
name = "moe-sdk"
base_url = "{}/v1"

[analytics]
enabled = false

[feedback]
enabled = false
"""
SET_FLAGS, UP = 0x8914, 1


def bring_loopback_up():
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SET_FLAGS, struct.pack("16sh22x", b"lo", UP))


async def main(folder):
    home, work = folder / "home", folder / "work"
    for each in (home, work):
        each.mkdir()
    (work / "note.txt").write_text("old\n")
    replies = [call("exec_command", cmd="sed -i s/old/new/ note.txt"), "Edited."]
    async with scripted(replies, context_length=1 << 17) as model:
        sessions, open_session = [], model.session
        model.session = lambda **more: sessions.append(open_session(**more)) or sessions[-1]
        async with hosting(create_app(model)) as url:
            (home / "config.toml").write_text(CONFIG.format(url))
            codex = Path(codex_cli_bin.__file__).with_name("bin") / "codex"
            # The model's one command is the script's, above.
            flags = ["--skip-git-repo-check", "--sandbox", "danger-full-access"]
            with anyio.fail_after(90):
                await anyio.run_process(
                    [codex, "exec", *flags, "Update the note."],
                    stdin=subprocess.DEVNULL,
                    stderr=None,
                    cwd=work,
                    env={"PATH": os.environ["PATH"], "HOME": str(home), "CODEX_HOME": str(home)},
                )
    json.dump([dataclasses.asdict(each.reply.usage) for each in sessions], sys.stdout)


if __name__ == "__main__":
    bring_loopback_up()
    anyio.run(main, Path(sys.argv[1]))
