"""Environment variables, and the logger that they turn on."""

import logging
import os

from funclip._base.checks import check_size

_ON, _OFF = ("1", "true", "on", "yes"), ("0", "false", "off", "no")
_LOGGER = logging.getLogger("funclip")


def interval(name: str, every: int | None, switches: list[str], default: int) -> int:
    """How often to log, where 0 is never. An argument overrides the environment."""
    if every is not None:
        check_size(name, every, 0)
        return every
    if True not in [_is_on(switch) for switch in switches]:
        return 0
    text = os.environ.get("FUNCLIP_LOG_EVERY", "").strip() or str(default)
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"FUNCLIP_LOG_EVERY must be a whole number, 1 or more, got {text!r}.")
    return int(text)


def log(line: str) -> None:
    """Log at INFO, visibly: whoever turned logging on wants to see it."""
    if _LOGGER.level == logging.NOTSET:
        _LOGGER.setLevel(logging.INFO)
    if _LOGGER.hasHandlers():
        _LOGGER.info("%s", line)
    elif _LOGGER.isEnabledFor(logging.INFO):
        # Not attached to the logger, or handlers that come later would print each line twice.
        logging.StreamHandler().handle(logging.makeLogRecord({"msg": line}))


def _is_on(switch: str) -> bool:
    text = os.environ.get(switch, "")
    word = text.strip().lower() or "0"
    if word not in _ON + _OFF:
        raise ValueError(f"{switch} must be one of {', '.join(_ON + _OFF)}, got {text!r}.")
    return word in _ON
