"""JSON that is still being written: what of it is settled, and how a stream of it is ended."""

import re
from dataclasses import dataclass

from moe_sdk._base.json_values import Json, object_from_json, to_json

# A string stops short of an escape that is not whole, and of half a surrogate pair.
_HIGH = r"\\u[dD][89abAB]\w\w"
_STRING = rf'"(?:[^"\\]++|\\[^u]|{_HIGH}\\u\w{{4}}|(?!{_HIGH})\\u\w{{4}})*+(")?'
_LANDMARK = re.compile(rf"{_STRING}|[{{}}\[\],:]", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Closed:
    """A text without its unsettled end, and what would make it whole."""

    text: str
    closers: str
    in_string: bool = False

    @property
    def whole(self) -> str:
        return self.text + self.closers


def closed_json(text: str) -> Closed:
    closers, previous = "", ""
    end, end_closers = 0, ""
    for hit in _LANDMARK.finditer(text):
        mark = hit[0][0]
        is_key = mark == '"' and closers[:1] == "}" and previous in "{,"
        if mark == '"' and hit[1] is None:
            if is_key:
                break
            return Closed(text[: hit.end()], '"' + closers, in_string=True)
        if mark in "{[":
            closers = "}]"[mark == "["] + closers
        elif mark in "}]":
            closers = closers[1:]
        if not (is_key or mark == ":"):
            end, end_closers = hit.start() if mark == "," else hit.end(), closers
        previous = mark
    return Closed(text[:end], end_closers)


def settled(arguments: Json | None, *, in_string: bool) -> str:
    """The start of the JSON of a call that has these arguments so far. Empty if that is unknown."""
    text = "" if arguments is None else to_json(arguments).rstrip("}]")
    # An open string may have been taken for a value of another type, which can still change.
    return "" if in_string and not text.endswith('"') else text.removesuffix('"')


def last_piece(sent: str, written: str, *, is_valid: bool) -> str:
    """What ends the pieces of a call's arguments, whose whole text is `written`."""
    if written.startswith(sent) and (is_valid or not sent):
        return written[len(sent) :]
    closed = closed_json(sent)
    if is_valid:
        # The model gave a key again. JSON's readers, too, take its last value.
        closers = closed.closers[:-1]
        ending = closers + ", " * (sent != "{" and written != "{}") + written[1:]
        if object_from_json(sent + ending) == object_from_json(written):
            return ending
    # Frameworks mend JSON that was only cut short, and would run the tool. None mends this.
    return '"' * closed.in_string + "]" * len(closed.closers) + f" {written}"
