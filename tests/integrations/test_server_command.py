"""`moe-sdk serve`, and the example that mounts the app, in processes of their own."""

import contextlib
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("uvicorn")
pytest.importorskip("openai")

pytest.importorskip("httpx")


from tests.integrations.servers import HELLO, started
from tests.support.commands import COMMAND, cli

pytestmark = pytest.mark.integrations

EXAMPLES = Path(__file__).parents[2] / "examples"


def serve(folder, *more, **environment):
    return started(
        *COMMAND, "serve", "-m", folder, "--port", 0, "--threads", 1, *more, **environment
    )


def test_it_takes_its_key_from_the_environment_and_ends_quietly_in_mid_reply(agent_folder):
    with serve(agent_folder, MOE_SDK_API_KEY="sesame") as (process, http):
        assert http.get("/v1/models").status_code == 401
        http.headers["authorization"] = "Bearer sesame"
        assert http.get("/v1/models").json()["data"][0]["id"] == agent_folder.name

        endless = {"messages": HELLO, "stream": True, "logit_bias": {"70": 100}, "n": 16}
        with (
            socket.create_connection(("127.0.0.1", http.base_url.port)) as stalled,
            http.stream("POST", "/v1/chat/completions", json=endless) as response,
        ):
            stalled.sendall(
                b"POST /v1/responses HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer sesame\r\n"
                b"Content-Type: application/json\r\nContent-Length: 9\r\n\r\n"
            )
            http.get("/v1/models")  # by when the stalled request has been seen
            process.send_signal(signal.SIGINT)
            assert "model_unavailable" in list(response.iter_lines())[-2]
            assert process.wait(30) == 130
        assert [line.split()[2] for line in process.stdout] == ["503", "499"]


def test_without_a_key_it_refuses_pages_of_hosts_that_it_was_not_given(agent_folder):
    allowed = "http://chat.invalid"
    with serve(agent_folder, "--allow-origin", allowed) as (_, http):
        asked = {"origin": allowed, "access-control-request-method": "POST"}
        preflight = http.options("/v1/responses", headers=asked)
        assert preflight.headers["access-control-allow-origin"] == allowed
        body = {"input": "Hello", "max_output_tokens": 1}
        statuses = [
            http.post("/v1/responses", json=body, headers={"origin": origin}).status_code
            for origin in (allowed, "http://localhost:3000", "http://page.invalid", "null")
        ]
    assert statuses == [200, 200, 403, 403]


def test_a_busy_port_is_reported_before_the_load():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = cli("serve", "-m", "./missing", "--port", taken.getsockname()[1])
    assert (done.returncode, done.stderr[:23]) == (1, b"error: cannot listen on")


def test_a_missing_extra_explains_itself():
    program = "import sys; sys.modules['uvicorn'] = None; import moe_sdk._cli as c; c.main()"
    done = subprocess.run([sys.executable, "-c", program, "serve"], capture_output=True)
    assert done.returncode == 1
    assert done.stderr == b"error: serving needs uvicorn: install moe-sdk with its extra `server`\n"


def test_the_example_shares_its_model_between_its_own_route_and_the_api(agent_folder):
    example = EXAMPLES / "mounted_server.py"
    with started(sys.executable, "-W", "error", example, agent_folder, 0) as (_, http):
        response = http.post("/llm/v1/responses", json={"input": "Hi", "max_output_tokens": 2})
        assert response.json()["usage"]["output_tokens"] > 0
        assert http.get("/stats").json()["steps"] > 0


def test_more_clients_than_open_files_give_one_line(agent_folder):
    arguments = (*COMMAND, "serve", "-m", agent_folder, "--port", 0, "--threads", 1)
    with started("sh", "-c", 'ulimit -n 64; exec "$@"', "sh", *arguments) as (process, http):
        with contextlib.ExitStack() as clients:
            for _ in range(100):
                clients.enter_context(socket.create_connection(("127.0.0.1", http.base_url.port)))
            assert "ulimit -n" in process.stdout.readline()
        assert http.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 1}).json()
        process.send_signal(signal.SIGINT)
        assert [line.split()[2] for line in process.stdout] == ["200"]


def test_a_contradiction_is_the_clients_mistake_and_keeps_the_connection(agent_folder):
    def asked(schema, **more):
        form = {"type": "json_schema", "json_schema": {"schema": schema}}
        body = {"messages": HELLO, "response_format": form, "reasoning_effort": "none"} | more
        response = http.post("/v1/chat/completions", json=body)
        return response.status_code, response.json()["error"]["message"]

    with serve(agent_folder) as (_, http):
        status, message = asked({"$ref": "#"})
        assert (status, "never ends" in message) == (400, True)
        for banned in b'"y':
            status, message = asked({"enum": ["yes"]}, logit_bias={str(banned): -100})
            assert (status, f"token {banned}" in message) == (400, True)
