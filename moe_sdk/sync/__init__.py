"""The same models, sessions and streams for plain code: `with moe_sdk.sync.load(source) as model`.

Any thread may call them, even under a running event loop. Ctrl-C does what a cancel does. The
models run on one background thread, and so do drafters and callbacks.
"""

from moe_sdk.sync._mirrors import Model, Session, Stream, load

__all__ = ["Model", "Session", "Stream", "load"]

for _name in __all__:
    globals()[_name].__module__ = __name__
del _name
