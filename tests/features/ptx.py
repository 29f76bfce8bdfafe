"""A GPU in Python, which runs the few PTX instructions that the self-test's kernels use."""

import operator
import re
import struct
from dataclasses import dataclass

WORD = 0xFFFFFFFF
FIRST_ADDRESS = 0x7F00_0000_0000


def single(value):
    """The nearest value of single precision."""
    return struct.unpack("f", struct.pack("f", value))[0]


ARITHMETIC = {
    "mov.u32": lambda a: a,
    "ld.param.u32": lambda a: a & WORD,
    "ld.param.u64": lambda a: a,
    "cvta.to.global.u64": lambda a: a,
    "add.u32": lambda a, b: (a + b) & WORD,
    "sub.u32": lambda a, b: (a - b) & WORD,
    "mul.lo.u32": lambda a, b: (a * b) & WORD,
    "mad.lo.u32": lambda a, b, c: (a * b + c) & WORD,
    "mad.wide.u32": lambda a, b, c: a * b + c,
    "shr.u32": operator.rshift,
    "and.b32": operator.and_,
    "xor.b32": operator.xor,
    "setp.ge.u32": operator.ge,
    "setp.eq.u32": operator.eq,
    "cvt.rn.f32.u32": single,
    "cvt.rzi.u32.f32": int,
    "fma.rn.f32": lambda a, b, c: single(a * b + c),
}


@dataclass
class Function:
    result: str
    parameters: list[str]
    body: list[list[str]]  # Each label or instruction, as its words.


def parse(text):
    text = re.sub(r"//.*", "", text)
    functions = {}
    header = r"\.(?:entry|func \(\.reg \S+ (\S+)\)) (\w+)\((.*?)\)\s*\{(.*?)\}"
    for result, name, parameters, body in re.findall(header, text, re.S):
        lines = [re.findall(r"[^\s,;()\[\]]+", line) for line in body.splitlines()]
        names = [parameter.split()[-1] for parameter in parameters.split(",")]
        functions[name] = Function(result, names, [line for line in lines if line and line[0] != ".reg"])
    return functions


class Gpu:
    """Stands in for `Cuda`. A read of a register or a cell that was never written raises KeyError."""

    def __init__(
        self, size, stored=lambda address, word: word, cell=lambda address: address, arithmetic=None
    ):
        self.size = size
        self.stored = stored  # What a cell holds after a word is written to it.
        self.cell = cell  # The cell that an address reaches.
        self.arithmetic = ARITHMETIC | (arithmetic or {})
        self.memory = {}
        self.allocated = []

    def open(self, ordinal):
        return 1

    def shares_host_memory(self, ordinal):
        return False

    def free_bytes(self):
        return self.size - sum(map(len, self.allocated))

    def allocate(self, size):
        assert size <= self.free_bytes()
        start = FIRST_ADDRESS + (len(self.allocated) << 32)
        self.allocated.append(range(start, start + size))
        return start

    def clear_word(self, address):
        self.memory[address] = 0

    def read_words(self, address, count):
        return [self.memory[self.cell(address + 4 * index)] for index in range(count)]

    def kernels(self, ptx, *names):
        self.functions = parse(ptx.decode())
        return [self.functions[name] for name in names]

    def run(self, kernel, blocks, threads, *values):
        for block in range(blocks):
            for thread in range(threads):
                special = {"%ctaid.x": block, "%nctaid.x": blocks, "%tid.x": thread, "%ntid.x": threads}
                self._call(kernel, [value.value for value in values], special)

    def _call(self, function, arguments, special):
        registers = special | dict(zip(function.parameters, arguments, strict=True))

        def value(word):
            return int(word, 0) if word[0].isdigit() else registers[word]

        place = 0
        while True:
            name, *operands = function.body[place]
            place += 1
            if name.startswith("@"):
                if not registers[name[1:]]:
                    continue
                name, *operands = operands
            if name == "ret":
                return registers[function.result] if function.result else None
            if name == "bra":
                place = function.body.index([f"{operands[0]}:"])
            elif name == "call":
                target, callee, *passed = operands
                registers[target] = self._call(self.functions[callee], list(map(value, passed)), special)
            elif name == "st.global.u32":
                self._store(*map(value, operands))
            elif name == "ld.global.u32":
                [registers[operands[0]]] = self.read_words(value(operands[1]), 1)
            elif name == "red.global.add.u32":
                self.memory[value(operands[0])] += value(operands[1])
            elif not name.endswith(":"):
                registers[operands[0]] = self.arithmetic[name](*map(value, operands[1:]))

    def _store(self, address, word):
        assert address % 4 == 0
        assert any(address in block and address + 3 in block for block in self.allocated)
        self.memory[self.cell(address)] = self.stored(address, word)
