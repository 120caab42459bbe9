"""One incident while it lasts: its figures, and the advice that they decide."""

import math
from collections.abc import Callable
from dataclasses import replace

from funclip._incidents import words
from funclip._incidents.incident import KINDS, Incident
from funclip._incidents.layers import NAMED, LayerPast
from funclip._incidents.past import Harm, Past
from funclip._incidents.reading import Reading
from funclip._incidents.suspects import Lineup, worst

OFTEN = 3  # times
_FAR = 3  # times the usual

Examples = Callable[[], Lineup] | None


def begun(harm: Harm, past: Past) -> Incident:
    usual_norm = math.exp(past.norms.usual)
    incident = Incident(harm.since, harm.kind, math.nan, usual_norm, layers=[])
    if math.isnan(past.losses.usual):
        return incident
    return replace(incident, usual_loss=past.losses.usual, best_loss=past.losses.lowest)


def worsened(
    before: Incident, harm: Harm, past: Past, layers: LayerPast, examples: Examples
) -> Incident:
    """With the last reading, which showed this `harm`."""
    now = past.last
    is_new = before.peak_step is None
    first_step = min(before.step, harm.since) if harm.kind == "stalled" else before.step
    incident = replace(
        before,
        step=first_step,
        kind=max(before.kind, harm.kind, key=KINDS.index),
        length=now.step - first_step + 1,
        recovered=False,
        loss_after=None,
        skipped_for_loss=before.skipped_for_loss + now.skipped_for_loss,
    )
    is_recast = is_new or incident.kind != before.kind
    for reading in past.since(incident.step) if is_recast else [now]:
        incident = _with_peaks(incident, reading)
    incident = replace(incident, action=harm.finding or incident.action)

    if now.trial is not None:
        incident = replace(incident, cause=now.trial.cause or before.cause, healing=str(now.trial))

    is_news = is_new or incident.peak_step == now.step
    may_yet_tell = not incident.layers and layers.has_past(now)
    if now.bad_weights:
        names = list(now.bad_weights[:NAMED])
        incident = replace(incident, layers=names, where=words.bad_weights(now))
    elif is_new or (is_news and (now.has_bad_norm or may_yet_tell)):
        names, where = layers.blame(now)
        incident = replace(incident, layers=names, where=where)
    if examples is not None and (is_news or before.recovered):
        lineup = examples()
        largest = tuple(worst([*incident.examples, *lineup.worst], NAMED))
        # The first that tell few from all decide, since a few bad ones can go on to hurt all.
        incident = replace(incident, examples=largest, spread=before.spread or lineup.spread())

    rate = now.learning_rate / math.exp(past.rates.usual)
    may_be_the_cause = is_new or incident.rate_growth > 1
    if may_be_the_cause and rate > max(_FAR, incident.rate_growth):
        incident = replace(incident, rate_growth=rate)
    update = (now.update_ratio or math.nan) / math.exp(past.updates.usual)
    if math.inf > update > max(_FAR, incident.update_growth):
        incident = replace(incident, update_growth=update)
    return incident


def advice(incident: Incident, past: Past, is_new: bool, earlier_rises: int) -> str:
    now = past.last
    if now.is_in_trial or incident.healing:
        return ""
    if now.bad_weights:
        return words.go_back(incident)
    if incident.rate_growth > 1:
        return words.lower_the_rate(incident)
    if incident.kind not in ("spike", "loss_rise") or incident.skipped_for_loss:
        return ""
    if incident.kind == "loss_rise" and earlier_rises + incident.repeats + 1 >= OFTEN:
        return words.keeps_coming(incident)
    if not is_new:
        return incident.advice
    first_loss = past.since(incident.step)[0].loss or math.nan
    is_rate_rising = now.learning_rate > 0 and math.log(now.learning_rate) > past.rates.usual
    if is_rate_rising or incident.update_growth > 1 or not past.has_loss_leapt(first_loss):
        return ""
    usual = past.losses.usual
    room = min((first_loss - usual) / 2, past.losses.leap_margin(past.loss_unit()))
    return words.skip_by_loss(usual, room)


def _with_peaks(incident: Incident, now: Reading) -> Incident:
    """The peak step goes by the loss if that rose, and else by the norm."""
    is_first = incident.peak_step is None
    is_peak = is_first
    if (norm := now.grad_norm) is not None:
        is_collapse = incident.kind == "drift" and norm < incident.usual_norm / _FAR
        is_worse = (
            0 < norm < incident.grad_norm if is_collapse else _is_worse(norm, incident.grad_norm)
        )
        if is_first or is_worse:
            incident = replace(incident, grad_norm=norm, action=words.action(now))
            is_peak |= incident.kind != "loss_rise"
    if (loss := now.loss) is not None:
        if incident.loss is None or _is_worse(loss, incident.loss):
            incident = replace(incident, loss=loss)
        is_peak |= loss == incident.loss and incident.kind == "loss_rise"
    return replace(incident, peak_step=now.step) if is_peak else incident


def _is_worse(value: float, peak: float) -> bool:
    return math.isfinite(peak) and not value <= peak
