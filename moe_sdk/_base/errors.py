"""The errors of the SDK. Each message names its cause and, where there is one, the remedy."""


class MoeError(Exception):
    """The base of every error here. Wrong arguments raise ValueError or TypeError instead."""


class ModelFileError(MoeError):
    """A checkpoint is missing, unreadable or damaged."""


class UnsupportedModelError(MoeError):
    """A checkpoint is sound, but needs something that this build or the checkpoint lacks."""


class MemoryBudgetError(MoeError):
    """The work does not fit in the memory budget."""


class ContextOverflowError(MoeError):
    """A prompt does not fit in the model's context."""

    def __init__(self, *args: object, tokens: int = 0, limit: int = 0) -> None:
        super().__init__(*args)
        self.tokens = tokens
        """The prompt's tokens. Of one that is far too long, only the first are counted."""
        self.limit = limit
        """The context's length."""


class InvalidCallError(MoeError, ValueError):
    """A tool call cannot be run as the model wrote it. Nothing has run."""


class SessionBusyError(MoeError):
    """Another task is waiting on the session, or a later call has taken it over."""


class SnapshotError(MoeError):
    """A saved session is damaged or another model's, or a prefix cache cannot be written."""


class NumericError(MoeError):
    """The model computed a value that is not finite."""


class BackendError(MoeError):
    """The backend or instruction set that was asked for cannot run here."""


class ClosedError(MoeError):
    """The session, model or runtime is closed."""
