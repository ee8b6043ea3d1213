"""Translates llama.cpp's GBNF to Lark rules.

llguidance has its own converter, but that makes long lexemes, which are matched greedily: `[a-z]+ "ing"` then never
ends. Here every lexeme is one character, so a grammar means exactly what it does in llama.cpp.
"""

import re

from ..errors import RequestError

MAX_NESTING = 24
MAX_RULES = 1000

_PART = re.compile(
    r"""(?P<blank>\s+|\#[^\n]*)
      | (?P<defined>[\w-]+)[ \t]*::=
      | (?P<name>[\w-]+)
      | "(?P<literal>(?:[^"\\]|\\.)*)"
      | \[(?P<negated>\^?)(?P<members>(?:[^\]\\]|\\.)*)\]
      | (?P<repeat>[*+?]|\{\s*\d{1,9}\s*(?:,\s*\d{0,9}\s*)?\})
      | (?P<mark>[|().])""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = r"\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|\\.|."
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", **{mark: mark for mark in '\\"[]-'}}


def gbnf_rules(source: str) -> tuple[str, list[str]]:
    """(the root rule's name, the rules)"""
    translator = _Translator(source.removeprefix("\ufeff"))
    translator.run()
    return translator.names["root"], [f"{translator.names[name]}: {body}" for name, body in translator.bodies.items()]


class _Translator:
    def __init__(self, source: str) -> None:
        self.source, self.at = source, 0
        self.names: dict[str, str] = {}  # GBNF's name -> Lark's, whose case has a meaning
        self.bodies: dict[str, str] = {}
        self._rule = ""
        self._groups: list[list[list[str]]] = []  # open groups -> alternatives -> items

    def run(self) -> None:
        while self.at < len(self.source):
            part = _PART.match(self.source, self.at)
            if part is None:
                is_token = self.source.startswith(("<", "!<"), self.at)
                raise self._error("tokens in <> are not supported" if is_token else "this is not GBNF")
            self._take(part)
            self.at = part.end()
        self._end_rule()
        if missing := [name for name in ("root", *self.names) if name not in self.bodies]:
            raise RequestError(f"the grammar does not define {missing[0][:80]!r}: add `{missing[0][:80]} ::= ...`")

    def _take(self, part: re.Match[str]) -> None:
        if part["blank"]:
            return
        if part["defined"]:
            self._end_rule()
            self._rule, self._groups = part["defined"], [[[]]]
            self._lark_name(self._rule)
            return
        if not self._groups:
            raise self._error("a grammar starts with a rule, such as `root ::= ...`")
        items = self._groups[-1][-1]
        if part["name"]:
            items.append(self._lark_name(part["name"]))
        elif part["literal"] is not None:
            letters = re.findall(_CHARACTER, part["literal"], re.DOTALL)
            items.append(_group([[f"/{self._code(letter)}/" for letter in letters]]))
        elif part["members"] is not None:
            ranges = ("-".join(map(self._code, filter(None, ends))) for ends in _RANGE.findall(part["members"]))
            items.append(f"/[{part['negated']}{''.join(ranges)}]/")
        elif part["repeat"]:
            if not items or items[-1][-1] in "*+?}":
                raise self._error("a repetition needs one item before it; put a repeated one in parentheses")
            items[-1] += re.sub(r"\s", "", part["repeat"])
        else:
            self._take_mark(part["mark"])

    def _take_mark(self, mark: str) -> None:
        if mark == ".":
            self._groups[-1][-1].append("/(?s:.)/")
        elif mark == "|":
            self._groups[-1].append([])
        elif mark == "(":
            if len(self._groups) > MAX_NESTING:
                raise self._error(f"parentheses nest more than {MAX_NESTING} deep")
            self._groups.append([[]])
        elif len(self._groups) == 1:
            raise self._error("a parenthesis is closed that was not opened")
        else:
            closed = self._groups.pop()
            self._groups[-1][-1].append(_group(closed))

    def _end_rule(self) -> None:
        if len(self._groups) > 1:
            raise self._error("a parenthesis is still open")
        if self._groups:
            self.bodies[self._rule] = _group(self._groups[0])

    def _lark_name(self, name: str) -> str:
        if len(self.names) > MAX_RULES:
            raise self._error(f"there are more than {MAX_RULES} rules")
        return self.names.setdefault(name, f"rule{len(self.names)}")

    def _code(self, letter: str) -> str:
        if len(letter) == 2 and letter[1] not in _ESCAPES:
            raise self._error(f"{letter} is not an escape")
        code = int(letter[2:], 16) if len(letter) > 2 else ord(_ESCAPES[letter[1]] if len(letter) == 2 else letter)
        return f"\\x{{{code:x}}}"

    def _error(self, problem: str) -> RequestError:
        line, near = self.source.count("\n", 0, self.at) + 1, self.source[self.at : self.at + 20]
        return RequestError(f"the grammar is broken at line {line}, near {near!r} ({problem}): correct it")


def _group(alternatives: list[list[str]]) -> str:
    return "(" + " | ".join(" ".join(items) or '""' for items in alternatives) + ")"
