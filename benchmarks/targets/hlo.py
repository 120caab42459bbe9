"""What a compiled program does, read from the text of its HLO."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, Self

import jax

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(?:, (.*))?$")
_BITS = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_VIEWS = {"bitcast", "copy-start", "copy-done", "slice-start", "slice-done"}  # and prefetches
_KERNELS = {"fusion", "custom-call", "copy", "sort", "dot", "convolution", "reduce"}
_MOVES = "all-gather", "all-to-all", "collective-permute"
_HOST = {"infeed", "outfeed", "send", "recv"}


class Instruction(NamedTuple):
    name: str
    type: str
    size: int  # of its results, in bytes
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def is_kernel(self) -> bool:
        return self.opcode in _KERNELS and "ConcatBitcast" not in self.attributes

    @property
    def needs_host(self) -> bool:
        return self.opcode in _HOST or bool(
            re.search(r'_target="\w*(callback|Host)', self.attributes)
        )


class Program(NamedTuple):
    """The counts are for one device. A loop's body counts once."""

    kernels: int
    all_reduces: int
    gathers: tuple[str, ...]  # the types that collectives other than sums move between devices
    reads: int  # the most kernels that read any one argument called `grads`
    moved: int  # bytes that the kernels read and write
    scratch: int
    branches: int  # at which a GPU waits for the host to look at a result
    host_calls: int

    @classmethod
    def of(cls, compiled: jax.stages.Compiled) -> Self:
        every = list(_instructions(compiled.as_text() or ""))
        counts = Counter(x.opcode.removesuffix("-start") for x in every)
        sizes, kernels = {x.name: x.size for x in every}, [x for x in every if x.is_kernel]
        loops = [x for x in every if x.opcode == "while" and "trip_count" not in x.attributes]
        return cls(
            kernels=len(kernels),
            all_reduces=counts["all-reduce"],
            gathers=tuple(x.type for x in every if x.opcode.removesuffix("-start") in _MOVES),
            reads=max(_reads(every).values(), default=0),
            moved=sum(x.size + sum(sizes[name] for name in set(x.operands)) for x in kernels),
            scratch=compiled.memory_analysis().temp_size_in_bytes,  # type: ignore[union-attr]
            branches=counts["conditional"] + len(loops),
            host_calls=sum(x.needs_host for x in every),
        )


def _instructions(text: str) -> Iterator[Instruction]:
    """Those of the entry, its loops and its branches. What is inside a kernel is left out."""
    inside = set(re.findall(r"(?: fusion\(.*calls|to_apply)=%([\w.-]+)", text))
    for name, body in re.findall(r"^(?:ENTRY )?%(\S+) .*?{\n(.*?)^}", text, re.M | re.S):
        for line in () if name in inside else body.splitlines():
            if not (found := _INSTRUCTION.match(line)):
                raise ValueError(f"Can't read this line of HLO: {line}")
            result, shape, opcode, operands, attributes = found.groups("")
            size = sum(
                int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", dims)))
                for bits, dims in _BITS.findall(shape)
            )
            names = re.findall(r"%([\w.-]+)", operands)
            yield Instruction(result, shape, size, opcode, names, attributes)


def _reads(every: list[Instruction]) -> Counter[str]:
    gradient_of: dict[str, str] = {}
    reads: Counter[str] = Counter()
    for x in every:
        sources = {gradient_of[name] for name in x.operands if name in gradient_of}
        if x.opcode == "parameter" and 'op_name="grads' in x.attributes:
            gradient_of[x.name] = x.name
        elif sources and (x.opcode in _VIEWS or "ConcatBitcast" in x.attributes):
            gradient_of[x.name] = sources.pop()
        else:
            reads.update(sources)
    return reads
