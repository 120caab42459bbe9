"""An incident's figures as sentences, and the words of advice."""

import math
from dataclasses import replace

from funclip._incidents.incident import Incident
from funclip._incidents.layers import listing, times
from funclip._incidents.reading import Reading

RUNNING_STATISTICS = (
    "Running statistics, as in BatchNorm, may still be spoiled: in torch pass model=, and for "
    'flax\'s batch_stats see "Running statistics" in the manual.'
)
_SPREADS = {"few": "It came from a few examples.", "all": "It came from all the examples."}


def described(incident: Incident) -> Incident:
    x = incident
    loss = _compared("loss", x.loss, x.usual_loss)
    if x.kind == "loss_rise" and x.loss and x.usual_loss and x.best_loss:
        has_crept_up = x.usual_loss - x.best_loss > x.loss - x.usual_loss
        loss += f" At its best it was {x.best_loss:.3g}." if has_crept_up else ""
    has_norm = x.kind in ("nonfinite", "stalled") or not math.isnan(x.grad_norm)
    norm = _compared("gradient norm", x.grad_norm, x.usual_norm) if x.action or has_norm else ""
    sentences = [norm, x.action, loss] if x.kind in ("spike", "drift") else [loss, norm, x.action]
    if x.kind == "stalled":
        sentences = [x.action, loss if x.loss else ""]
    elif x.peak_step != x.step:
        sentences.append(f"It was worst at step {x.peak_step}.")
    if x.skipped_for_loss:
        count = "1 step was" if x.skipped_for_loss == 1 else f"{x.skipped_for_loss} steps were"
        sentences.append(f"{count} skipped for the loss.")
    if x.update_growth > 1:
        sentences.append(f"Updates grew {times(x.update_growth)}.")
    if x.rate_growth > 1:
        sentences.append(f"The learning rate had grown {times(x.rate_growth)}.")
    sentences += [x.where, _SPREADS.get(x.spread or "", "")]
    if x.examples:
        sentences.append(f"Largest example: {x.examples[0]}.")
    if x.repeats:
        sentences.append(
            "It came again." if x.repeats == 1 else f"It came again {x.repeats} times."
        )
    first, *others = filter(None, sentences)
    return replace(x, account=" ".join([first, *(s[0].upper() + s[1:] for s in others)]))


def action(now: Reading) -> str:
    """What was done on this step."""
    if now.skipped:
        sentences = ["The step was skipped."]
        if now.has_bad_norm and now.loss_scale < 1:
            sentences.append(f"The loss scale has fallen to {now.loss_scale:.3g}.")
        if now.is_nonfinite and not now.keeps_buffers:
            sentences.append(RUNNING_STATISTICS)
        return "" if now.skipped_for_loss else " ".join(sentences)
    if now.has_bad_norm:
        is_known_taken = not now.may_overflow
        return "The step was not skipped, so the weights may be spoiled." if is_known_taken else ""
    if now.grad_norm and now.clip_scale < 1:
        return f"It was clipped to {now.grad_norm * now.clip_scale:.3g}."
    return "It was not clipped." if now.clip_scale == 1 else ""


def bad_weights(now: Reading) -> str:
    return f"These weights are not finite: {listing(now.bad_weights)}."


def go_back(incident: Incident) -> str:
    return (
        f"No step can mend that: go on from weights of before step {incident.step}. If they are "
        "float16, keep them in float32."
    )


def lower_the_rate(incident: Incident) -> str:
    return (
        f"Go on at a lower learning rate, from weights of before step {incident.step}. Load the "
        "weights alone: a resume puts the old rate back."
    )


def keeps_coming(incident: Incident) -> str:
    cause = "The loss keeps rising, which points to the rate, unless bad data keeps coming too."
    return f"{cause} {lower_the_rate(incident)}"


def skip_by_loss(usual: float, room: float) -> str:
    """A rule would not do: on a resume that adds it, it has seen no loss yet."""
    limit = round(usual + room, 1 - math.floor(math.log10(room)))
    return (
        f"If the data is bad, resume from just before it with skip_loss_above={limit!r} and "
        "restart_on_mismatch=True, or in JAX migrate_state."
    )


def _compared(name: str, value: float | None, usual: float | None) -> str:
    """As in "the loss was 7.4, and is usually 2.6."."""
    if value is None:
        return ""
    ending = "." if usual is None or math.isnan(usual) else f", and is usually {usual:.3g}."
    return f"the {name} was {value:.3g}{ending}"
