"""A Ray cluster that keeps to loopback. Import this before anything imports Ray."""

import os
import socket
from contextlib import contextmanager
from pathlib import Path

import pytest

# Otherwise Ray looks for the address of its route to the internet, and listens there.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

CHECKOUT = Path(__file__).parents[2]


@contextmanager
def local_cluster(*, cpus):
    """Gives the base URL at which an app will answer once it is deployed."""
    import ray
    from ray import serve

    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported too early"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with pytest.MonkeyPatch.context() as patch:
        # Even with the dashboard and usage statistics off, this process asks clouds' metadata
        # servers where it is running.
        patch.setattr(ray._private.node.Node, "start_api_server", lambda *_, **__: None)
        patch.setenv("PYTHONPATH", os.pathsep.join([str(CHECKOUT), str(CHECKOUT / "adapters")]))
        try:
            ray.init(
                address="local",
                num_cpus=cpus,
                include_dashboard=False,
                log_to_driver=False,
                object_store_memory=100 << 20,
            )
            assert ray.util.get_node_ip_address() == "127.0.0.1"
            serve.start(http_options={"host": "127.0.0.1", "port": port})
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            ray.shutdown()
