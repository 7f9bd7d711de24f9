from moe_sdk._cli import main

main()
