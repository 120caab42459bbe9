"""Faults in how a run is set up. They don't pass by themselves, and each is told once."""

import math
from dataclasses import replace

import numpy as np

from funclip._incidents.incident import Incident
from funclip._incidents.layers import LayerPast, blame, listing
from funclip._incidents.reading import Reading
from funclip._incidents.series import FEW
from funclip._incidents.streaks import LONG, Streak

_THROTTLE = 0.1  # the factor of clipping
_UNDER_EPSILON = 1e-6  # a layer of this norm has values near Adam's 1e-8, or below


class Standing:
    """A throttle, and layers without a gradient."""

    def __init__(self, layers: LayerPast) -> None:
        self.incidents: list[Incident] = []
        self._layers = layers
        self._throttled = Streak()

    def read(self, now: Reading, usual_norm: float, rl: bool) -> list[Incident]:
        """Those that are new."""
        is_throttled = _slows_sgd(now) or _starves_adam(now)
        if not now.skipped:
            self._throttled.follow(now.step, is_throttled)
        self.incidents = [self._followed(x, now) for x in self.incidents]
        new = []
        is_told = any(x.kind == "throttled" for x in self.incidents)
        if is_throttled and self._throttled.has_lasted(LONG, FEW) and not is_told:
            new.append(_throttle(self._throttled.first, now, usual_norm))
        if not rl and (idle := self._layers.idle(now)):
            told = {name for x in self.incidents if x.kind == "stalled" for name in x.layers}
            if untold := {name: step for name, step in idle.items() if name not in told}:
                new.append(_idle_layers(untold, now, usual_norm))
        return [replace(x, length=now.step - x.step + 1, peak_step=now.step) for x in new]

    def _followed(self, incident: Incident, now: Reading) -> Incident:
        if incident.kind == "throttled":
            needed = LONG if incident.recovered else 1
            holds = self._throttled.has_lasted(needed, readings=1)
        else:
            holds = not (incident.recovered or self._layers.has_gradient(incident.layers[0], now))
        if holds:
            return replace(incident, length=now.step - incident.step + 1, recovered=False)
        return incident if incident.recovered else replace(incident, recovered=True)


def _slows_sgd(now: Reading) -> bool:
    return now.step_scale < _THROTTLE and not now.has_bad_norm


def _starves_adam(now: Reading) -> bool:
    """Whether a few layers hold the norm, so that clipping leaves the others next to nothing."""
    if not (0 < now.clip_scale < _THROTTLE and (active := now.norms[now.norms > 0]).size > 1):
        return False
    clipped = (now.grad_norm or 0) * now.clip_scale
    has_one_factor = math.isclose(clipped, now.clip_threshold, rel_tol=1e-5)  # not one a layer
    typical = np.sort(active)[(active.size - 1) // 2]
    return has_one_factor and typical * now.clip_scale < _UNDER_EPSILON < typical


def _throttle(step: int, now: Reading, usual: float) -> Incident:
    norm = now.grad_norm or math.nan
    largest = blame(now.names, now.norms)
    if _starves_adam(now):
        norms = dict(zip(now.names, now.norms.tolist(), strict=True))
        layers = [name for name in largest.layers if norms[name] > _THROTTLE * norm]
        account = (
            f"the gradient norm was {norm:.3g}, nearly all of it in {listing(layers)}. Clipping "
            "cuts the other layers' gradients to under Adam's epsilon, so they hardly learn."
        )
        advice = "Give what holds the norm a group of its own, with funclip.clip_by_group."
    else:
        layers = largest.layers
        account = (
            f"the gradient norm was {norm:.3g}. Clipping keeps cutting it, now to "
            f"{now.step_scale:.2g} of that, which slows this optimizer. {largest.sentence}"
        )
        roomy = float(f"{2 * max(norm, usual):.2g}")
        advice = f"If the learning rate was chosen without this limit, set max_norm={roomy:g}."
    return Incident(step, "throttled", norm, usual, layers, account=account.strip(), advice=advice)


def _idle_layers(since: dict[str, int], now: Reading, usual: float) -> Incident:
    names = list(since)
    account = f"{len(names)} of {len(now.names)} layers get no gradient: {listing(names)}."
    norm = now.grad_norm or math.nan
    return Incident(min(since.values()), "stalled", norm, usual, names, account=account)
