"""The package, built and installed as its users do. `.ci/package` makes the builds quick."""

import email
import json
import os
import re
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import anyio
import pytest

import moe_sdk
from tests.support import tiny

# Without ccache, a fixture compiles the whole core.
BUILD_SECONDS = 1800
pytestmark = [pytest.mark.package, pytest.mark.timeout(BUILD_SECONDS)]

CHECKOUT = Path(__file__).parents[2]
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text("utf-8"))["project"]
RELEASE = f"moe_sdk-{PROJECT['version']}"
CORE = "_moe_sdk_native.abi3.so"
PROMPT, TOKENS = "Why is the sky blue?", 24


def run(*command, cwd=None):
    # The second would make NumPy use instructions that an emulated CPU lacks.
    dropped = ("PYTHONPATH", "OPENBLAS_CORETYPE")
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, timeout=BUILD_SECONDS, check=False
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-8000:].decode(errors="replace")
    return done.stdout.decode()


def install(folder, requirement):
    """Into a fresh environment, which gets the newest release of each dependency."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    pip = (sys.executable, "-m", "pip", "--python", folder / "bin/python")
    run(*pip, "install", "--no-compile", requirement, cwd=folder)
    return folder


def reply_in(environment, model, emulator=()):
    program = Path(__file__).with_name("stream_reply.py")
    python = (*emulator, environment / "bin/python", "-I", "-W", "error")
    return json.loads(run(*python, program, model, PROMPT, str(TOKENS), cwd=environment))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The checkout as it is now, committed or not."""
    bare = tmp_path_factory.mktemp("repository")
    run("git", "init", "--bare", bare)
    git = ("git", f"--git-dir={bare}", f"--work-tree={CHECKOUT}")
    run(*git, "add", "--all", cwd=CHECKOUT)
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    run(*git, *author, "commit", "--no-gpg-sign", "--message=Add everything", cwd=CHECKOUT)
    return bare


@pytest.fixture(scope="module")
def sources(repository):
    listed = run("git", "ls-tree", "-rz", "--name-only", "HEAD", cwd=repository)
    return set(listed.rstrip("\0").split("\0"))


@pytest.fixture(scope="module")
def built(repository, tmp_path_factory):
    """`build` makes the source distribution, and the wheel from that."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, CHECKOUT, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(built):
    (file,) = built.glob(f"{RELEASE}-cp311-abi3-*.whl")
    return file


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return install(tmp_path_factory.mktemp("from_wheel"), wheel)


@pytest.fixture(scope="module")
def from_git(repository, tmp_path_factory):
    return install(tmp_path_factory.mktemp("from_git"), f"git+{repository.as_uri()}")


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    """With weights that go through the integer kernels, the tables and the float ones."""
    formats = {"attn_q": "Q8_0", "attn_k": "IQ4_NL", "ffn_gate_exps": "Q4_0", "ffn_up": "MXFP4"}
    return tiny.save_gguf(tiny.granite(), tmp_path_factory.mktemp("model") / "tiny.gguf", formats)


@pytest.fixture(scope="module")
def expected(model_file):
    async def generate():
        async with moe_sdk.load(model_file) as model:
            greedy = moe_sdk.Sampling(temperature=0)
            stream = model.session().stream(PROMPT, sampling=greedy, max_tokens=TOKENS)
            return [token async for token in stream]

    tokens = anyio.run(generate)
    assert len(tokens) == TOKENS
    assert len({token.id for token in tokens}) > 3
    return {"ids": [token.id for token in tokens], "text": "".join(each.text for each in tokens)}


def test_the_source_distribution_holds_the_sources_and_nothing_else(built, sources):
    with tarfile.open(built / f"{RELEASE}.tar.gz") as archive:
        names = {name.removeprefix(f"{RELEASE}/") for name in archive.getnames()}
    assert names == sources | {"PKG-INFO"}


def test_the_wheel_holds_the_two_packages_and_the_core(wheel, sources):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
    packages = [name for name in sources if name.startswith(("moe_sdk/", "adapters/moe_adapters/"))]
    records = ("METADATA", "RECORD", "WHEEL", "entry_points.txt")
    assert names == {
        CORE,
        *(name.removeprefix("adapters/") for name in packages),
        *(f"{RELEASE}.dist-info/{name}" for name in records),
    }
    assert {"moe_sdk/py.typed", "moe_adapters/py.typed"} <= names


def test_the_wheel_describes_itself(wheel):
    with zipfile.ZipFile(wheel) as archive:
        metadata = email.message_from_string(archive.read(f"{RELEASE}.dist-info/METADATA").decode())
    assert metadata["Requires-Python"] == ">=3.11"
    assert metadata["Description-Content-Type"] == "text/markdown"
    assert metadata.get_payload().startswith("# moe-sdk")
    needed = [each for each in metadata.get_all("Requires-Dist") if "extra ==" not in each]
    assert len(needed) == len(PROJECT["dependencies"])


def test_the_core_exports_one_symbol_and_needs_only_the_systems_libraries(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        core = archive.extract(CORE, tmp_path)
    exported = run("nm", "--dynamic", "--defined-only", "--format=just-symbols", core)
    assert exported.split() == ["PyInit__moe_sdk_native"]
    linking = run("readelf", "--dynamic", core)
    needed = set(re.findall(r"\(NEEDED\).*\[(lib[\w+]+)\.so", linking))
    assert {"libc"} <= needed <= {"libc", "libm", "libstdc++", "libgcc_s", "libdl", "libpthread"}
    assert "PATH)" not in linking


@pytest.mark.parametrize("origin", ["from_wheel", "from_git"])
def test_an_installed_package_streams_a_reply(request, origin, model_file, expected):
    environment = request.getfixturevalue(origin)
    reply = reply_in(environment, model_file)
    assert Path(reply["package"]).is_relative_to(environment)
    assert reply["tokenizers"].startswith("1.")
    assert (reply["ids"], reply["text"]) == (expected["ids"], expected["text"])

    options = ("--model", model_file, "--temperature=0", f"--max-tokens={TOKENS}")
    printed = run(environment / "bin/moe-sdk", "run", PROMPT, *options, "--json", cwd=environment)
    assert json.loads(printed)["tokens"] == expected["ids"]
    assert run(environment / "bin/moe-sdk", "run", PROMPT, *options, cwd=environment).strip()


@pytest.mark.parametrize(
    ("cpu", "offered"),
    [
        pytest.param("Nehalem", ["scalar"], id="no AVX"),
        pytest.param("IvyBridge", ["scalar"], id="AVX and F16C, but no AVX2"),
        pytest.param("Haswell", ["avx2", "scalar"], id="AVX2, but no AVX-512"),
    ],
)
def test_the_wheel_runs_on_an_older_cpu(from_wheel, model_file, expected, cpu, offered):
    reply = reply_in(from_wheel, model_file, emulator=("qemu-x86_64", "-cpu", cpu))
    assert (reply["isa"], reply["offered"]) == (offered[0], offered)
    assert reply["ids"] == expected["ids"]
    for isa, refusal in reply["refusals"].items():
        cause = f"isa={isa!r} cannot run on this CPU; choose from {offered}"
        assert refusal == (None if isa in offered else cause)
