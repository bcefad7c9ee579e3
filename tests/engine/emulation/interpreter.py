"""A kernel as closures, one for each instruction, that run a warp at a time.

A step takes the warp and its registers. One that may wait returns an iterable of `Wait`s.
Arithmetic runs in all lanes; only memory and variables heed the mask.
"""

import numpy as np

from engine.ir.program import Array, Kind
from tests.engine.emulation import arithmetic, ptx, visibility
from tests.engine.emulation.machine import LANES, WARP, Block, Mask
from tests.engine.emulation.memory import (
    SHARED_START,
    Fault,
    Region,
    buffer_address,
    tensor_map_address,
)
from tests.engine.emulation.registers import Registers

_MOST_ITERATIONS = 1 << 20  # of one loop. More would take hours, and mean a wrong bound


class Program:
    def __init__(self, kernel, target):
        self.target, self.registers = target, Registers()
        self._start = self.body(kernel.body)

    def run(self, launch, buffers):
        regions = [Region(f"buffer {n}", x, buffer_address(n)) for n, x in enumerate(buffers)]
        with np.errstate(all="ignore"):
            for number in range(launch.blocks):
                try:
                    Block(launch, number, regions).run(self._start, self.registers.initial)
                except Fault as fault:
                    fault.add_note(f"in block {number} of {launch.name}")
                    raise

    def body(self, instructions):
        """Gives the generator function that runs them on a warp."""
        steps = [(self._step(instruction), instruction) for instruction in instructions]

        def run(warp):
            registers = warp.registers
            for step, instruction in steps:
                try:
                    if waits := step(warp, registers):
                        yield from waits
                except Fault as fault:
                    fault.add_note(f"in warp {warp.number}, at {_describe(instruction)}")
                    raise

        return run

    def _step(self, instruction):
        if instruction.op is Kind.ASSEMBLY:
            return ptx.step_of(instruction, self.registers, self.target)
        slots = map(self.registers.slot, (*instruction.results, *instruction.args))
        if function := arithmetic.function_of(instruction):
            return _computation(function, *slots)
        if instruction.op.name not in _RULES:
            raise Fault(f"a GPU has no instruction for {instruction.op}")
        return _RULES[instruction.op.name](self, instruction, *slots)


def _describe(instruction):
    if instruction.op is Kind.ASSEMBLY:
        return instruction.detail[0][:100]
    return " ".join([instruction.op, *(f"v{x.number}" for x in instruction.results)])


def _computation(function, result, *args):
    first, last = args[0], args[-1]

    def unary(warp, registers):
        registers[result] = function(registers[first])

    def binary(warp, registers):
        registers[result] = function(registers[first], registers[last])

    def general(warp, registers):
        registers[result] = function(*[registers[slot] for slot in args])

    return {1: unary, 2: binary}.get(len(args), general)


# The launch


def _source(find):
    """The rule for a scalar that `find` takes from the warp and the instruction's detail."""

    def rule(program, instruction, result):
        storage = instruction.results[0].dtype.storage

        def step(warp, registers):
            registers[result] = np.full((WARP, 1), find(warp, instruction.detail), storage)

        return step

    return rule


def _address(what):
    if not isinstance(what, Array):
        return tensor_map_address(what)
    return SHARED_START + what.position if what.space == "shared" else buffer_address(what.position)


# Memory and variables


def _addresses(warp, array, offset):
    return warp.each(offset).astype(np.int64) * array.dtype.itemsize + _address(array)


def _load(program, instruction, result, offset):
    array, alignment = instruction.detail
    storage, lanes = array.dtype.storage, instruction.results[0].lanes

    def step(warp, registers):
        access = _addresses(warp, array, offset), lanes * storage.itemsize, alignment
        if array.space == "shared":
            data = visibility.read(warp, LANES[warp.mask.lanes], *access)
        else:
            data = warp.block.buffers[array.position].read(*access)
        values = data != 0 if storage.kind == "b" else data.view(storage)
        if warp.mask.count < WARP:
            loaded, values = values, np.zeros((WARP, lanes), storage)
            values[warp.mask.lanes] = loaded
        registers[result] = values

    return step


def _store(program, instruction, offset, value):
    array, alignment = instruction.detail

    def step(warp, registers):
        access = _addresses(warp, array, offset), registers[value][warp.mask.lanes], alignment
        if array.space == "shared":
            visibility.write(warp, LANES[warp.mask.lanes], *access)
        else:
            warp.block.buffers[array.position].write(*access)

    return step


def _get(program, instruction, result):
    variable = program.registers.slot(instruction.detail)

    def step(warp, registers):
        registers[result] = registers[variable]

    return step


def _set(program, instruction, value):
    variable = program.registers.slot(instruction.detail)

    def step(warp, registers):
        new = registers[value]
        if warp.mask.count < WARP and (old := registers[variable]) is not None:
            new = np.where(warp.mask.flags[:, None], new, old)
        registers[variable] = new

    return step


# Control


def _loop(program, instruction, index, start, stop, stride):
    body = program.body(instruction.bodies[0])

    def step(warp, registers):
        outer = warp.mask
        registers[index] = registers[start]
        for _ in range(_MOST_ITERATIONS):
            warp.mask = Mask.of(warp.mask.flags & (registers[index] < registers[stop])[:, 0])
            if not warp.mask.count:
                warp.mask = outer
                return
            yield from body(warp)
            registers[index] = registers[index] + registers[stride]
        raise Fault("the loop does not end")

    return step


def _when(program, instruction, condition):
    bodies = [program.body(body) for body in instruction.bodies]

    def step(warp, registers):
        outer, holds = warp.mask, registers[condition][:, 0]
        for side, body in enumerate(bodies):
            warp.mask = Mask.of(outer.flags & (~holds if side else holds))
            if warp.mask.count:
                yield from body(warp)
        warp.mask = outer

    return step


# Threads


def _warp_barrier(warp, registers):
    warp.require_convergence()
    visibility.synchronize(warp)


def _barrier(warp, registers):
    _warp_barrier(warp, registers)
    yield warp.block.arrive(0)


def _uniform(program, instruction, result, value):
    def step(warp, registers):
        warp.require_convergence()
        warp.uniform(value)
        registers[result] = registers[value]

    return step


def _exchange(program, instruction, result, value):
    partners = LANES ^ instruction.detail

    def step(warp, registers):
        warp.require_convergence()
        registers[result] = registers[value][partners]

    return step


# By the kind's name. A rule takes the program, the instruction, and the slots of its results and
# then its arguments.
_RULES = {
    "BLOCK": _source(lambda warp, _: warp.block.number),
    "THREAD": _source(lambda warp, _: warp.number * WARP + LANES[:, None]),
    "PARAMETER": _source(lambda warp, position: warp.block.launch.constants[position]),
    "ADDRESS": _source(lambda warp, what: _address(what)),
    "LOAD": _load,
    "STORE": _store,
    "PREFETCH": lambda *_: lambda warp, registers: None,
    "GET": _get,
    "SET": _set,
    "LOOP": _loop,
    "WHEN": _when,
    "BARRIER": lambda *_: _barrier,
    "WARP_BARRIER": lambda *_: _warp_barrier,
    "UNIFORM": _uniform,
    "EXCHANGE": _exchange,
}
