"""Counts the work in a compiled program's text. XLA's own count takes each loop once, and misses kernels."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.+?) ([a-z][a-z-]*)\((.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,]*)\]")
_COLLECTIVE = re.compile(r"(all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(-start)?")


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    #: The type and dimensions of each array that it gives.
    arrays: list[tuple[str, list[int]]]
    operation: str
    rest: str

    def attribute(self, pattern: str) -> str:
        match = re.search(pattern, self.rest)
        return match[1] if match else ""

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.rest.partition("), ")[0])

    @property
    def scope(self) -> str:
        """Where in the JAX program it came from."""
        return self.attribute(r'op_name="([^"]*)"')


Computation = dict[str, Instruction]


@dataclasses.dataclass
class Tally:
    """For one device. FLOPs are those of matrix products, and a collective's bytes are its larger side's."""

    flops: float = 0.0
    #: The "calls" and "bytes" of each kind.
    collectives: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)


class Program:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = {}
        for line in text.splitlines():
            if heading := re.match(r"(ENTRY )?%(\S+) .*\{$", line):
                current = self.computations["ENTRY" if heading[1] else heading[2]] = {}
            elif match := _INSTRUCTION.match(line):
                arrays = [(kind, _numbers(sizes)) for kind, sizes in _ARRAY.findall(match[2])]
                current[match[1]] = Instruction(match[1], arrays, match[3], match[4])

    def instructions(self) -> Iterator[Instruction]:
        for computation in self.computations.values():
            yield from computation.values()

    def tally(self, repeats: Callable[[str], float | None], kernel_flops: Callable[[str], float]) -> Tally:
        """Both are given a scope. `repeats` says how often a loop or a branch that depends on the data runs its
        body each time it is reached, or None for any other. `kernel_flops` is the work of one call to a kernel."""
        tally, channels = Tally(), set()

        def visit(name: str, times: float) -> None:
            computation = self.computations[name]
            for instruction in computation.values():
                if instruction.operation == "convolution":
                    tally.flops += times * _convolution_flops(instruction, computation)
                elif instruction.operation == "dot":
                    left = computation[instruction.operands[0]].arrays[0][1]
                    summed = (left[i] for i in _numbers(instruction.attribute(r"lhs_contracting_dims=\{(.*?)\}")))
                    tally.flops += times * 2 * math.prod(instruction.arrays[0][1]) * math.prod(summed)
                elif "tpu_custom_call" in instruction.attribute(r'custom_call_target="(\w+)"'):
                    tally.flops += times * kernel_flops(instruction.scope)
                elif kind := _COLLECTIVE.fullmatch(instruction.operation):
                    # A collective that overlaps with arithmetic is printed once for each of its phases.
                    channel = instruction.attribute(r"channel_id=(\d+)") or instruction.name, instruction.scope
                    if channel not in channels:
                        channels.add(channel)
                        totals = tally.collectives.setdefault(kind[1], {"calls": 0, "bytes": 0})
                        totals["calls"] += times
                        totals["bytes"] += times * _moved(instruction, computation)
                for callee, count in self._callees(instruction, repeats):
                    visit(callee, times * count)

        visit("ENTRY", 1.0)
        return tally

    def _callees(self, instruction: Instruction, repeats: Callable[[str], float | None]) -> list[tuple[str, float]]:
        if instruction.operation == "while":
            count = repeats(instruction.scope)
            return [(instruction.attribute(r"body=%([\w.-]+)"), self._trips(instruction) if count is None else count)]
        if instruction.operation == "conditional":
            *_, last = re.findall(r"%([\w.-]+)", instruction.attribute(r"branch_computations=\{(.*?)\}"))
            count = repeats(instruction.scope)
            return [(last, 1.0 if count is None else count)]
        callee = instruction.attribute(r"\b(?:calls|to_apply)=%([\w.-]+)")
        return [(callee, 1.0)] if callee else []

    def _trips(self, loop: Instruction) -> int:
        """A loop of fixed length counts up from zero to the one constant in its condition."""
        if known := loop.attribute(r'"known_trip_count":\{"n":"(\d+)"'):
            return int(known)
        condition = self.computations[loop.attribute(r"condition=%([\w.-]+)")].values()
        bounds = [each.attribute(r"^(\d+)\)") for each in condition if each.operation == "constant"]
        if len(bounds) != 1 or not bounds[0]:
            raise ValueError(f"Cannot tell how often the loop {loop.scope or loop.name} runs.")
        return int(bounds[0])


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"-?\d+", text)))


def _bytes(arrays: list[tuple[str, list[int]]]) -> int:
    return sum(math.prod(sizes) * (_numbers(kind) or [8])[0] // 8 for kind, sizes in arrays)


def _moved(collective: Instruction, computation: Computation) -> int:
    given = sum(_bytes(computation[operand].arrays) for operand in collective.operands)
    # The start of an asynchronous gather or permute returns its operands as well.
    returns_operands = collective.operation in ("all-gather-start", "collective-permute-start")
    return max(given, _bytes(collective.arrays) - given * returns_operands)


def _convolution_flops(convolution: Instruction, computation: Computation) -> int:
    """A TPU does every product as a convolution, with batch axes as windows most of whose taps meet no input."""
    inputs, kernel = (computation[operand].arrays[0][1] for operand in convolution.operands)
    labels = re.split(r"_|->", convolution.attribute(r"dim_labels=(\w+->\w+)"))
    sizes = [
        dict(zip(*pair, strict=True)) for pair in zip(labels, (inputs, kernel, convolution.arrays[0][1]), strict=True)
    ]
    window = dict(part.split("=") for part in convolution.attribute(r"window=\{(.*?)\}").split())

    def taps(axis: str) -> int:
        def setting(name: str, default: int) -> int:
            return _numbers(window[name].split("x")[int(axis)])[0] if name in window else default

        stride, before = setting("stride", 1), setting("pad", 0)
        gap, spread = setting("lhs_dilate", 1), setting("rhs_dilate", 1)
        places = (
            output * stride - before + tap * spread for output in range(sizes[2][axis]) for tap in range(sizes[1][axis])
        )
        return sum(place % gap == 0 and 0 <= place // gap < sizes[0][axis] for place in places)

    return 2 * sizes[2]["b"] * sizes[2]["f"] * sizes[1]["i"] * math.prod(map(taps, filter(str.isdigit, labels[2])))
