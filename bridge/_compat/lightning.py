"""Lightning doesn't tell a callback which of the values that it logs reach the loggers."""

from typing import Any


def is_writing_logs(trainer: Any) -> bool:
    """Whether it will, at the end of this batch."""
    return trainer._logger_connector.should_update_logs
