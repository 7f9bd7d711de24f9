"""The built-in model families. They use only `moe_sdk.ir`, as any other adapter would."""
