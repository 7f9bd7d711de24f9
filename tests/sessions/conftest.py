from tests.support.loops import anyio_backend

__all__ = ["anyio_backend"]
