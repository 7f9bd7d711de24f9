"""Serves OpenAI's API from two Ray Serve replicas, until Ctrl-C.

python examples/ray_serve.py [MODEL]

It joins the cluster that RAY_ADDRESS names, or starts one here. Clients use the base URL
http://127.0.0.1:8000/v1.
"""

import os
import sys
from unittest import mock

from ray import serve

from moe_sdk.integrations.ray import build_app

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

if __name__ == "__main__":
    app = build_app(
        sys.argv[1] if len(sys.argv) > 1 else MODEL,
        replicas=2,
        # Small enough for both to share a desktop. Without these, each takes a node to itself.
        load_options={"threads": 1, "memory": "4GiB"},
        api_key=os.environ.get("MOE_SDK_API_KEY"),
    )
    # Ray's dashboard process asks clouds' metadata addresses where it runs, and no setting stops
    # that. A cluster that starts here does without it.
    with mock.patch("ray._private.node.Node.start_api_server"):
        serve.run(app, blocking=True)
