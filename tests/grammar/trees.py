"""Random grammars as trees of our own, their GBNF, and their languages by enumeration.

Nothing here uses the package, so these can judge its parser as well as its matchers.
"""

import string
from dataclasses import dataclass

# Either side of each change in UTF-8's length or lead byte, and of the surrogates.
EDGES = [0, 0x7F, 0x80, 0xBF, 0xC0, 0x7FF, 0x800, 0xFFF, 0x1000, 0xD7FF, 0xE000, 0xFFFF]
EDGES += [0x10000, 0x3FFFF, 0x40000, 0xFFFFF, 0x100000, 0x10FFFF]
SURROGATES = range(0xD800, 0xE000)
AWKWARD = ' "\\]-^#|\n\r\t0Zé€語😀'
NAMES = ["root", "x", "item-2", "root_b"]


@dataclass
class Text:
    text: str


@dataclass
class Class:
    ranges: list
    negated: bool = False

    def holds(self, code):
        is_listed = any(first <= code <= last for first, last in self.ranges)
        return is_listed != self.negated and code not in SURROGATES and 0 <= code <= 0x10FFFF

    def is_empty(self):
        ends = [0, 0xE000, *(end for pair in self.ranges for end in pair)]
        return not any(self.holds(end + step) for end in ends for step in (0, 1))


@dataclass
class Form:
    """A token form. In a language, a token that is read by its id is a surrogate."""

    spelling: str
    tokens: tuple = ()


def stand_in(token):
    return chr(SURROGATES[token])


@dataclass
class Use:
    name: str


@dataclass
class All:
    parts: list


@dataclass
class Either:
    parts: list


@dataclass
class Times:
    part: object
    least: int
    most: int | None


def random_alphabet(rng):
    return list(dict.fromkeys(["a", "b", rng.choice(AWKWARD), chr(rng.choice(EDGES))]))


def random_class(rng, alphabet):
    def end():
        code = rng.choice([*map(ord, alphabet * 4), *EDGES, 0xD800, 0xDFFF])
        return min(max(code + rng.choice([0, 0, 0, -1, 1]), 0), 0x10FFFF)

    ranges = []
    for _ in range(rng.choice([0, 1, 1, 1, 2, 3])):
        pair = [end(), end()] if rng.random() < 0.6 else [ord(rng.choice(alphabet))] * 2
        ranges.append(tuple(sorted(pair, reverse=rng.random() < 0.1)))
    return Class(ranges, negated=rng.random() < (0.25 if ranges else 0.8))


def random_run(rng, alphabet):
    """A stretch of nearly any text, like a string's inside, often with a bound on its length."""
    hole = ord(rng.choice(['"', '"', '"', "\n", "q", " ", "7", *alphabet[2:]]))
    least, span = rng.choice([0, 0, 1, 5]), rng.choice([None, None, rng.randrange(40)])
    return Times(Class([(hole, hole)], negated=True), least, span and least + span)


def random_rules(rng, alphabet, *, runs=False, forms=()):
    names = NAMES[: rng.randint(1, len(NAMES))]

    def text():
        return Text("".join(rng.choices(alphabet, k=rng.choice([0, 1, 1, 1, 2, 3]))))

    def tree(depth):
        kind = rng.random() * (1 if depth else 0.5)
        if forms and kind < 0.5 and rng.random() < 0.4:
            return rng.choice(forms)
        if runs and kind < 0.15:
            return random_run(rng, alphabet)
        if kind < 0.22:
            return text()
        if kind < 0.33:
            return random_class(rng, alphabet)
        if kind < 0.5:
            return Use(rng.choice(names))
        if kind < 0.82:
            parts = [tree(depth - 1) for _ in range(rng.choice([0, 2, 2, 2, 3]))]
            return Either(parts) if parts and kind < 0.64 else All(parts)
        least = rng.choice([0, 0, 0, 1, 1, 2, 3])
        return Times(tree(depth - 1), least, rng.choice([None, None, least, least + 1, least + 3]))

    def rule(name):
        use = Use(rng.choice([name, *names]))
        shapes = [[use, tree(1)], [tree(1), use], [text(), use, text()], [use, use]]
        return Either([All(rng.choice(shapes)), tree(2)]) if rng.random() < 0.5 else tree(3)

    return {name: rule(name) for name in names}


def render(rules, rng):
    """One of the many ways to write `rules`."""

    def gap():
        return rng.choice([" "] * 8 + ["\t", "\n  ", ' # x ::= "( [\n'])

    def character(code, reserved):
        forms = [f"\\U{code:08X}"] + [f"\\u{code:04x}"] * (code <= 0xFFFF)
        forms += [f"\\x{code:02X}"] * (code <= 0xFF)
        if chr(code) in "\n\r\t":
            forms += [repr(chr(code))[1:-1]] * 3
        elif chr(code) not in reserved and code not in SURROGATES:
            forms += [chr(code)] * 6
        return rng.choice(forms + ["\\" + chr(code)] * 3 * (chr(code) in string.punctuation))

    def members(pair):
        return "-".join(character(code, "\\]-^") for code in dict.fromkeys(pair))

    def counts(least, most):
        forms = [f"{{{least},{'' if most is None else most}}}"]
        forms += [f"{{{least}}}"] * (least == most) + [f"{{,{most}}}"] * bool(most and not least)
        short = {(0, None): "*", (1, None): "+", (0, 1): "?"}.get((least, most))
        return rng.choice(forms + [short] * 3 * bool(short))

    def written(tree, needs_group=()):
        if isinstance(tree, needs_group) or rng.random() < 0.05:
            return f"({written(tree)}{rng.choice(['', gap()])})"
        match tree:
            case Text(text):
                return '"' + "".join(character(ord(each), '\\"') for each in text) + '"'
            case Class([], True):
                return "."
            case Class(ranges, negated):
                return f"[{'^' * negated}{''.join(map(members, ranges))}]"
            case Use(name) | Form(name):
                return name
            case All(parts):
                return gap().join(written(part, Either) for part in parts)
            case Either(parts):
                return f"{rng.choice(['', gap()])}|{gap()}".join(map(written, parts))
            case Times(part, least, most):
                return written(part, (All, Either)) + counts(least, most)

    lines = [f"{name}{gap()}::={gap()}{written(tree)}" for name, tree in rules.items()]
    rng.shuffle(lines)
    text = rng.choice(["", "", "\ufeff"]) + "\n".join(lines) + rng.choice(["", "\n", " # end"])
    return text.replace("\n", rng.choice(["\n", "\r\n"]))


def enumerate_language(rules, alphabet, length):
    """The sentences of `root`, and the beginnings of sentences, of up to `length` of `alphabet`.

    A beginning counts however long or foreign its ending, so only an empty language has none.
    """
    nothing, empty_text = (set(), set()), ({""}, {""})
    known = dict.fromkeys(rules, nothing)

    def joined(heads, tails):
        return {head + tail for head in heads for tail in tails if len(head + tail) <= length}

    def then(left, right):
        if not right[1]:
            return nothing
        return joined(left[0], right[0]), left[1] | joined(left[0], right[1])

    def union(languages):
        return tuple(set().union(*side) for side in zip(*languages, strict=True))

    def language(tree):
        match tree:
            case Text(text):
                starts = {text[:end] for end in range(length + 1)}
                return starts & {text}, starts
            case Class():
                members = {each for each in alphabet if tree.holds(ord(each))}
                return nothing if tree.is_empty() else (members, {"", *members})
            case Form(_, tokens):
                members = set(map(stand_in, tokens))
                return members, {"", *members}
            case Use(name):
                return known[name]
            case Either(parts):
                return union(map(language, parts))
            case All(parts):
                result = empty_text
                for part in parts:
                    result = then(result, language(part))
                return result
            case Times(part, least, most):
                once, powers = language(part), [empty_text]
                for _ in range(least + length if most is None else most):
                    powers.append(then(powers[-1], once))
                return union(powers[least:])

    while (grown := {name: language(tree) for name, tree in rules.items()}) != known:
        known = grown
    return known["root"]
