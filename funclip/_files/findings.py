"""All of a run but its rows, as JSON. A record and a saved History both have it."""

import json
from dataclasses import replace

from funclip._incidents.incident import Incident
from funclip._incidents.suspects import suspects_from_json
from funclip._run.run import GivenUp, Run


def as_json(run: Run, **more: object) -> str:
    given_up = [
        {"first_step": x.first_step, "last_step": x.last_step, "folder": x.folder}
        | {"incidents": [incident.to_json() for incident in x.incidents]}
        for x in run.given_up
    ]
    incidents = None if run.incidents is None else [x.to_json() for x in run.incidents]
    found = {"incidents": incidents, "suspects": list(map(vars, run.suspects))}
    return json.dumps(found | {"given_up": given_up, "chosen": run.chosen, "rl": run.rl} | more)


def with_findings(run: Run, text: str | bytes) -> Run:
    """Raises a ValueError, a TypeError or a KeyError if the text is damaged."""
    saved = json.loads(text)
    incidents = saved["incidents"]
    given_up = [
        GivenUp(**x | {"incidents": list(map(Incident.from_json, x["incidents"]))})
        for x in saved.get("given_up", [])
    ]
    return replace(
        run,
        incidents=None if incidents is None else list(map(Incident.from_json, incidents)),
        suspects=suspects_from_json(saved["suspects"]),
        given_up=given_up,
        chosen=dict(saved.get("chosen", {})),
        rl=saved.get("rl"),
    )
