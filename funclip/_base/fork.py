"""JAX's threads don't survive a fork, and a child that waited for them would hang."""

import os

_ran_before_fork = _stranded = False


def check_not_forked() -> None:
    if _stranded:
        raise RuntimeError(
            "This process was forked after JAX had run, so JAX would hang here. Clip in the main "
            'process, or start workers with the "spawn" or "forkserver" method.'
        )


def _before() -> None:
    global _ran_before_fork
    # JAX has no public way to ask. Imported here, a change in it can't break `import funclip`.
    from jax._src.xla_bridge import backends_are_initialized

    _ran_before_fork = backends_are_initialized()


def _in_child() -> None:
    global _stranded
    _stranded = _ran_before_fork


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_child=_in_child)
