"""`python -m moe_sdk` is the `moe-sdk` command."""

from moe_sdk._cli import main

main()
