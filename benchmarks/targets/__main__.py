"""Print what steps on a sharded transformer of 7B shapes compile to, in Markdown."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import jax
from tables import Row, print_table

from targets import steps
from targets.hlo import Program
from targets.model import TARGETS, Sizes

COLUMNS: dict[str, Callable[[Program], object]] = {
    "Kernels": lambda program: program.kernels,
    "All-reduces": lambda program: program.all_reduces,
    "Gathers": lambda program: len(program.gathers),
    "Reads": lambda program: program.reads or "-",
    "Moved, GB": lambda program: f"{program.moved / 1e9:.2f}",
    "Scratch, MB": lambda program: f"{program.scratch / 1e6:,.0f}",
}


def rows(target: str, dtype: str) -> Iterator[Row]:
    def compiled(optimizer: steps.Optimizer, grad: Callable | None = None) -> Program | None:
        try:
            return steps.compile_step(optimizer, target, dtype, Sizes(), grad)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return None

    def row(step: str, *programs: Program | None) -> Row:
        def cell(column: Callable[[Program], object]) -> str:
            ours, *peer = ("too big" if x is None else column(x) for x in programs)
            return f"{ours} ({peer[0]})" if peer else str(ours)

        return {"Step": step} | {name: cell(column) for name, column in COLUMNS.items()}

    yield row("No clipping", compiled(steps.ADAMW))
    for name, pair in steps.OPTIMIZERS.items():
        yield row(name, *map(compiled, pair))
    whole = partial(compiled, grad=steps.plain_grad)
    yield row("Whole step, no clipping", whole(steps.ADAMW))
    yield row("Whole step, global clip", *map(whole, steps.OPTIMIZERS["clip_by_global_norm"]))
    grads = steps.clipped_grad, steps.optax_clipped_grad
    yield row("Whole step, clipped_grad", *(compiled(steps.ADAMW, grad) for grad in grads))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--targets", nargs="+", choices=TARGETS, default=TARGETS)
for target, dtype in product(parser.parse_args().targets, ("float32", "bfloat16")):
    print(f"\n8 x {target}, {dtype}; compiled and not run; optax in brackets\n")
    print_table(rows(target, dtype))
