"""The error for a back end that cannot run."""


class BackendError(RuntimeError):
    """A back end or schedule that was asked for by name cannot run here."""
