"""A detector in a checkpoint. docs/checkpoints.md gives the format."""

import math
from typing import Any

from funclip._incidents import words
from funclip._incidents.detector import Detector
from funclip._incidents.incident import Incident
from funclip._incidents.past import Past
from funclip._incidents.reading import Reading
from funclip._incidents.series import Series

_FORMAT = 2
_READING = (
    *("step", "grad_norm", "loss", "update_ratio", "learning_rate", "step_scale"),
    *("skipped", "skipped_for_loss", "may_overflow", "is_in_trial"),
)
_LEVELS = "start", "first", "lowest", "highest"


def to_json(detector: Detector) -> dict[str, Any]:
    past = detector.past
    readings = {name: [getattr(x, name) for x, _ in past.recent] for name in _READING}
    levels = {name: [getattr(x, key) for key in _LEVELS] for name, x in _series(past).items()}
    return {
        "format": _FORMAT,
        "count": detector.count,
        "incidents": [x.to_json() for x in detector.ended],
        "open": detector.open and detector.open.to_json(),
        "calm": detector.calm,
        "standing": [x.to_json() for x in detector.standing.incidents],
        "readings": readings | {"ordinary": [is_ordinary for _, is_ordinary in past.recent]},
        "levels": levels,
        "large_step": past.large_step,
        "first_reward": past.first_reward,
    }


def load_json(detector: Detector, saved: Any) -> None:
    """Into a new detector. Damage raises a ValueError, a TypeError or a KeyError."""
    saved = saved if "format" in saved else _from_format_1(saved)
    if saved["format"] != _FORMAT:
        raise ValueError(f"they have format {saved['format']}, and we read up to {_FORMAT}")
    past = detector.past
    columns = saved["readings"]
    names = [name for name in _READING if name in columns]
    for *values, is_ordinary in zip(*(columns[x] for x in (*names, "ordinary")), strict=True):
        reading = Reading(**dict(zip(names, values, strict=True)))
        past.read(reading, bool(is_ordinary))
        detector.standing.read(reading, math.nan, past.rl)
    # The readings don't reach back to where these were set.
    for name, levels in saved["levels"].items():
        for key, level in zip(_LEVELS, levels, strict=True):
            setattr(_series(past)[name], key, float(level))
    past.large_step = float(saved["large_step"])
    past.first_reward = saved["first_reward"]

    detector.count = int(saved["count"])
    detector.ended.extend(map(Incident.from_json, saved["incidents"]))
    detector.standing.incidents = list(map(Incident.from_json, saved["standing"]))
    if saved["open"] is not None:
        detector.open = detector.last_warning = Incident.from_json(saved["open"])
    detector.calm = int(saved["calm"])


def _series(past: Past) -> dict[str, Series]:
    return {"loss": past.losses, "log_grad_norm": past.norms, "log_update_ratio": past.updates}


def _from_format_1(saved: Any) -> dict[str, Any]:
    """It has the latest ordinary losses and norms, without their steps."""
    memory = saved["memory"]
    past = memory["past"]
    losses = past["losses"]["ordinary"]
    norms = list(map(math.exp, past["norms"]["ordinary"]))
    count = max(len(losses), len(norms))
    readings = {
        "step": list(range(saved["step"] - count + 1, saved["step"] + 1)),
        "loss": [None] * (count - len(losses)) + losses,
        "grad_norm": [None] * (count - len(norms)) + norms,
        "ordinary": [True] * count,
    }
    levels = {"loss": [past["first_loss"], past["first_loss"], past["best_loss"], math.nan]}
    episode = memory["episode"]
    # Layers without a gradient were among those that had ended.
    idle = [x for x in saved["incidents"] if "layers get no gradient" in x["account"]]
    return {
        "format": _FORMAT,
        "count": saved["count"],
        "incidents": [x for x in saved["incidents"] if x not in idle],
        "open": _from_episode(episode).to_json() if episode and episode["kind"] else None,
        "calm": episode["calm"] if episode else 0,
        "standing": [*memory["standing"].values(), *idle],
        "readings": readings,
        "levels": {} if math.isnan(past["best_loss"]) else levels,
        "large_step": max(-math.inf, past["largest_norm"]),
        "first_reward": None,
    }


def _from_episode(episode: Any) -> Incident:
    same = "step", "kind", "usual_norm", "layers", "action", "where", "examples", "spread"
    goes_by_loss = episode["kind"] == "loss_rise" or episode["norm_step"] is None
    fields = {name: episode[name] for name in (*same, "rate_growth", "update_growth")} | {
        "grad_norm": episode["norm"],
        "length": episode["last_step"] - episode["step"] + 1,
        "peak_step": episode["loss_step" if goes_by_loss else "norm_step"],
        "loss": None if episode["loss_step"] is None else episode["loss"],
        "usual_loss": None if math.isnan(episode["usual_loss"]) else episode["usual_loss"],
        "recovered": episode["is_back"],
        "repeats": episode["returns"],
        "skipped_for_loss": episode["skips_for_loss"],
    }
    return words.described(Incident.from_json(fields))
