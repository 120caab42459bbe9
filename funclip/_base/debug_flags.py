"""`jax_debug_nans` and `jax_debug_infs` raise at any such value. Ours are no fault of the run."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

from funclip._base.trees import is_float, leaf_name

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def without_false_alarms(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Turn both flags off inside, where NaN and inf fill the branches that are not taken.

    Under `jax_debug_infs`, a limit of infinity in the result becomes the largest float.
    """

    @wraps(function)
    def quiet(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        forbids_inf = jax.debug_infs.value
        with jax.debug_nans(False), jax.debug_infs(False):
            result = function(*args, **kwargs)
            return jax.tree.map_with_path(_bounded_limit, result) if forbids_inf else result

    return quiet


def _bounded_limit(path: KeyPath, x: Any) -> Any:
    is_limit = leaf_name(path).endswith(("clip_threshold", "skip_threshold", "loss_threshold"))
    return jnp.minimum(x, jnp.finfo(x.dtype).max) if is_limit and is_float(x) else x
