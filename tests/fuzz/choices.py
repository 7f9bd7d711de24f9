"""Turns a fuzzer's bytes into decisions, and those into damage that still parses."""

import copy

INTEGERS = [0, 1, -1, 2, 3, 5, 31, 32, 33, 255, 1024, 1025, 2**16, 2**31 - 1, 2**31, 2**32, 2**63]
FLOATS = [0.0, -1.0, 0.5, 1.0, 1e-40, 1e-300, 1e38, 1e300, float("inf"), float("nan")]
OTHERS = [None, True, False, "", "x", "../x", "\0", "é", [], [0], [[]], [""], {}, {"a": 1}, 10**400]


class Choices:
    """Once the bytes run out, every choice is the first."""

    def __init__(self, data):
        self._data = iter(data)

    def below(self, end):
        value = 0
        for _ in range(((end - 1).bit_length() + 7) // 8):
            value = value << 8 | next(self._data, 0)
        return value % end

    def one_in(self, count):
        return self.below(count) == count - 1

    def of(self, options):
        return options[self.below(len(options))]

    def value(self, old, words=("",)):
        """Mostly of the old one's type, since that gets furthest."""
        if self.one_in(4):
            return copy.deepcopy(self.of(INTEGERS + FLOATS + OTHERS))
        if isinstance(old, bool):
            return not old
        if isinstance(old, int):
            return self.of([old + 1, old - 1, old * 2, old // 2, *INTEGERS])
        if isinstance(old, list):
            return copy.deepcopy(self.of([old[1:], old[:-1], old * 2, old[::-1]]))
        if isinstance(old, str):
            return self.of([old[1:], old * 2, self.of(words), self.of(words)])
        return self.of(FLOATS if isinstance(old, float) else INTEGERS)

    def edit(self, tree, words=("",)):
        """Changes, drops or adds one value somewhere in a dict or a list."""
        while tree:
            key = self.of(list(tree) if isinstance(tree, dict) else range(len(tree)))
            if isinstance(tree[key], dict | list) and tree[key] and not self.one_in(5):
                tree = tree[key]
            elif self.one_in(8):
                del tree[key]
                return
            else:
                old = tree[key]
                if isinstance(tree, dict) and self.one_in(4):
                    key = self.of(words)
                tree[key] = self.value(old, words)
                return

    def edits(self, tree, words=("",), most=3):
        for _ in range(self.below(most + 1)):
            self.edit(tree, words)

    def damaged(self, content):
        """Bytes that may be overwritten, cut short or have a run taken out."""
        content = bytearray(content)
        while content and self.one_in(3):
            at = self.below(len(content))
            number = self.of(INTEGERS).to_bytes(9, "little", signed=True)[: self.of([1, 4, 8])]
            end = self.of([at + len(number)] * 4 + [at, len(content)])
            content[at:end] = self.of([number, number, bytes([self.below(256)]), b""])
        return bytes(content)
