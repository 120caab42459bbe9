"""How many real faults `stabilize` tells of in time, and how often it cries wolf."""

import csv
import json
import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tables import Row, print_table

import funclip
from study import cartpole, faults, finetune, lora, tasks

SEEDS, REAL_SEEDS = np.arange(8, 16), range(3)  # the rules were chosen on others
# Their own data, rates or loss scales hurt these, so an alarm there isn't false.
UNHEALTHY = "Corrupted", "Heavy tails", "explodes", "mislabelled", "Norms grow"


def _is_told_in_time(history: funclip.History, start: int, patience: int, rl: bool) -> bool:
    """By a detector that has seen no later step."""
    seen, count = funclip.History(rl=rl), start + patience - 1
    columns = history.columns(), history.leaf_columns()
    seen.record(*({name: x[:count] for name, x in part.items()} for part in columns))
    return any(incident.step >= start for incident in seen.incidents())


def _fault_row(
    name: str, histories: list[funclip.History], start: int, patience: int, rl: bool = False
) -> Row:
    found = sum(_is_told_in_time(history, start, patience, rl) for history in histories)
    counts = [len(history.incidents()) for history in histories]
    return {
        "Fault": name,
        "Within, steps": str(patience),
        "Found": f"{found} of {len(histories)}",
        "Incidents a run": f"{np.mean(counts):.1f}",
    }


def _by_seed(seen: Any, rl: bool = False) -> list[funclip.History]:
    history = funclip.History(rl=rl)
    history.record(*seen, run_axis=0)
    return [history.run(seed) for seed in range(len(SEEDS))]


def _small_fault(fault: faults.Fault, is_planted: bool) -> list[funclip.History]:
    return _by_seed(jax.jit(jax.vmap(fault.run, (0, None)))(SEEDS, is_planted))


def _small_task(task: tasks.Task) -> list[funclip.History]:
    def observe(params: Any, state: Any, loss: jax.Array) -> Any:
        return funclip.metrics(state) | {"loss": loss}, funclip.leaf_norms(state, params)

    def run(seed: jax.Array) -> Any:
        return task.run(lambda x: funclip.stabilize(x, track_leaves=True), seed, observe)[2]

    return _by_seed(jax.jit(jax.vmap(run))(SEEDS), rl=isinstance(task.problem, tasks.Game))


def _healthy_runs() -> Iterator[tuple[str, str, list[funclip.History]]]:
    for fault in {id(fault.model): fault for fault in faults.FAULTS}.values():
        yield "The small models above", fault.name, _small_fault(fault, is_planted=False)
    for task in (*tasks.FOR_DESIGN, *tasks.SET_ASIDE):
        kind = (
            "Sparse rewards" if isinstance(task.problem, tasks.Game) else "Other supervised tasks"
        )
        has_exponential = task.what in ("Poisson counts", "Learned variance")
        if not any(word in task.name for word in UNHEALTHY):
            yield (
                "Losses with an exponential" if has_exponential else kind,
                task.name,
                _small_task(task),
            )
    yield "PPO on CartPole", "PPO", [cartpole.run(int(seed)) for seed in SEEDS]
    yield "Pretrained models", "LoRA", [lora.run(None, seed) for seed in REAL_SEEDS]
    for tuning in (*finetune.FOR_DESIGN, *finetune.SET_ASIDE):
        if not any(word in tuning.name for word in UNHEALTHY):
            yield "Pretrained models", tuning.name, [tuning.history(seed=0)]


def trial() -> None:
    logging.getLogger("funclip").setLevel(logging.ERROR)
    rows = []
    for fault in faults.FAULTS:
        histories = _small_fault(fault, is_planted=True)
        rows.append(_fault_row(fault.name, histories, faults.START, fault.patience))
    for bad in lora.FAULTS:
        histories = [lora.run(bad, seed) for seed in REAL_SEEDS]
        rows.append(_fault_row(bad.name, histories, lora.START, bad.patience))
    histories = [cartpole.run(int(seed), reward_factor=1000) for seed in SEEDS[:3]]
    rows.append(_fault_row("PPO: rewards in another unit", histories, cartpole.START, 5, rl=True))
    print_table(rows)


def alarms() -> None:
    logging.getLogger("funclip").setLevel(logging.ERROR)
    steps, found = Counter[str](), dict[str, Counter[str]]()
    for group, name, histories in _healthy_runs():
        steps[group] += sum(map(len, histories))
        kinds = (f"{name}: {x.kind}" for history in histories for x in history.incidents())
        found.setdefault(group, Counter()).update(kinds)
    print_table(
        [
            {
                "Healthy runs": group,
                "Steps": f"{steps[group]:,}",
                "Alarms": str(found[group].total()),
                "Where": ", ".join(f"{where} ({n})" for where, n in found[group].items()),
            }
            for group in sorted(steps)
        ]
    )


def on_logs(folder: Path) -> None:
    """Trainer states named `<id>.json`, and an index.csv with id, label, first_step, last_step."""
    runs, told, most = Counter[str](), Counter[str](), Counter[str]()
    with (folder / "index.csv").open(encoding="utf-8") as file:
        labels = list(csv.DictReader(file))
    for run in labels:
        seen = funclip.History()
        for row in json.loads((folder / f"{run['id']}.json").read_bytes())["log_history"]:
            if row["step"] <= float(run["last_step"] or "inf") and row.keys() - {"step"}:
                seen.record(row)
        runs[run["label"]] += 1
        whole = funclip.History.load(folder / f"{run['id']}.json")
        most[run["label"]] = max(most[run["label"]], len(whole.incidents()))
        told[run["label"]] += any(x.step >= int(run["first_step"] or 0) for x in seen.incidents())
    print_table(
        [
            {
                "Runs": label,
                "With an incident": f"{told[label]} of {n}",
                "Most in one": str(most[label]),
            }
            for label, n in runs.items()
        ]
    )
