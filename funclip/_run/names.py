"""What people call their columns. Another tool's name for one goes into `_USUAL`."""

import re
from collections.abc import Collection

_TRAIN = "(train_|training_)?"
# For each meaning, patterns from the surest on. They match a name in lower case, with "_" for each
# of its separators.
_USUAL = {
    "step": [
        "step|current_steps|global_step_max_steps",
        "(train_|trainer_)?global_step",
        f"_step|steps|{_TRAIN}(step|it|iter|iteration)",
    ],
    "epoch": [f"{_TRAIN}epoch"],
    "loss": [
        "loss",
        f"{_TRAIN}(batch_)?loss(_step)?|loss_train(ing)?",
        f"{_TRAIN}(total|lm|epoch)_loss|{_TRAIN}loss_(total|epoch)",
    ],
    "grad_norm": [
        "grad_norm",
        f"{_TRAIN}(total_|global_)?(grad|grads|gradient|g)_?norm(_step)?|grad_2_0_norm_total",
    ],
    "learning_rate": ["learning_rate", f"{_TRAIN}(lr|learning_rate)", "lr_.*"],
    "reward": [f"{_TRAIN}reward", "rollout_ep_rew_mean|objective_rlhf_reward|critic_rewards_mean"],
}
# Failing those, in a file.
_LIKELY = {
    "loss": "(?!.*(val|test|scale|threshold|skipped))(.*_)?loss(_.*)?",
    "grad_norm": "(.*_)?(grad|gradient)_?norm",
}


def matches(meaning: str, names: Collection[str], likely: bool = True) -> list[str]:
    """The names that fit the first pattern which any fits."""
    patterns = _USUAL[meaning] + ([_LIKELY[meaning]] if likely and meaning in _LIKELY else [])
    spelled = {name: re.sub(r"[\s_/.-]+", "_", name.strip().lower()) for name in names}
    for pattern in patterns:
        if found := [name for name in names if re.fullmatch(pattern, spelled[name])]:
            return found
    return []


def sure_match(meaning: str, names: Collection[str]) -> str | None:
    found = matches(meaning, names, likely=False)
    return found[0] if len(found) == 1 else None


def prefixes(names: Collection[str]) -> list[str]:
    """Of the clippers. A group's keys lie under those of its clipper."""
    found = [x.removesuffix("grad_norm") for x in names if f"/{x}".endswith("/grad_norm")]
    return [x for x in found if not any(x != other and x.startswith(other) for other in found)]
