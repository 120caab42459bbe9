"""Faults in how a run is set up. They don't pass by themselves, and each is told once."""

import math
from dataclasses import replace

from funclip._incidents.incident import Incident, compared
from funclip._incidents.layers import blame, listing
from funclip._incidents.reading import Reading


def slowed_sgd(step: int, now: Reading, usual: float) -> Incident:
    largest = blame(now.names, now.norms)
    account = (
        f"{compared('gradient norm', now.grad_norm, usual)} Clipping keeps cutting it, now to "
        f"{now.step_scale:.2g} of that, which slows this optimizer. {largest.sentence}"
    )
    roomy = float(f"{2 * (now.grad_norm if math.isnan(usual) else usual):.2g}")
    advice = f"Set max_norm={roomy:g}, or take the loss's mean in place of its sum."
    return _throttle(step, now, usual, largest.layers, account, advice)


def crowded_out(step: int, now: Reading, usual: float) -> Incident:
    norms = dict(zip(now.names, now.norms.tolist(), strict=True))
    largest = blame(now.names, now.norms)
    layers = [name for name in largest.layers if norms[name] > now.grad_norm / 100]
    account = (
        f"the gradient norm was {now.grad_norm:.3g}, nearly all of it in {listing(layers)}. "
        "Clipping cuts the other layers' gradients to under Adam's epsilon, so they hardly learn."
    )
    advice = "Give what holds the norm a group of its own, with funclip.clip_by_group."
    return _throttle(step, now, usual, layers, account, advice)


def too_steep(step: int, now: Reading, usual: float) -> Incident:
    largest = blame(now.names, now.norms)
    account = (
        f"the gradient norm was {now.grad_norm:.3g}, and has been over a million times the loss "
        f"from the start. {largest.sentence}"
    )
    advice = "Check the initial weights and the normalization, and that any loss scale is undone."
    return _throttle(step, now, usual, largest.layers, account, advice)


def idle_layers(since: dict[str, int], now: Reading, usual: float) -> Incident:
    names = list(since)
    account = f"{len(names)} of {len(now.names)} layers get no gradient: {listing(names)}."
    advice = "If they should learn, look for a detach, or a branch that the loss doesn't use."
    step = min(since.values())
    return Incident(
        step, "stalled", now.grad_norm, usual, names[:5], account=account, advice=advice
    )


def _throttle(
    step: int, now: Reading, usual: float, layers: list[str], account: str, advice: str
) -> Incident:
    incident = Incident(step, "throttled", now.grad_norm, usual, layers)
    return replace(incident, account=account.strip(), advice=advice)
