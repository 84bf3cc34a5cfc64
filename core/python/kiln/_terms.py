"""Rewords the message of a mistake in Python's terms.

Every check is written once, in Lua, and its message names values and gives examples as a Lua
programmer would write them. Those few words and spellings are translated here. Text in single
quotes is the user's own, and is left alone unless it is exactly one of Lua's values.
"""

import re

# These sentences advise what a Python program would do in another way altogether.
_ADVICE = {
    ", and declare other types with ffi.cdef": ", with void * for a pointer to any other type",
    "kiln.tensor can reinterpret it": "convert it, or give a view of it as that type",
    "declare one, or use kiln.tensor": "declare one, or give an array",
    "give kiln.tensor(pointer, { shape = ... })": "give an array",
    "give an FFI array, or kiln.tensor(pointer, { shape = ... })": "give an array",
    "an FFI array or pointer of numbers, a buffer or a DLPack tensor": "an array or a buffer",
    "a buffer, not a table": "a buffer, not a list or dictionary",
    'kiln.load("cpp", { ... })': 'kiln.load("cpp", source=...)',
    "; call its methods with a colon": "",
    "a table of its arguments by name": "its arguments by name",
    "pass a kiln.tensor, or": "pass an array, or",
    "cannot convert 'table'": "cannot convert 'list'",
    "NaN; if it adds to that": "NaN, so write that in place; if it adds to that",
    "'<eof>'": "the end",
}

# A message with one of these is about a template's own code, which is Lua.
_ABOUT_LUA = ("attempt to ", "the type of what is stored")

# A field that must be a table must be a dictionary, unless it is one of these.
_FIELDS = {
    "candidates": "a list",
    "helpers": "a list",
    "kernel": "a kernel",
    "key": "a list",
    "steps": "a list",
    "template": "a template",
}
_ADVICE |= {f"'{name}' must be a table": f"'{name}' must be {to}" for name, to in _FIELDS.items()}

_WORDS = {
    "not a nil": "not None",
    "be a nil": "be None",
    "be null": "be None",
    "cdata<void *>: NULL": "None",
    "nil": "None",
    "true": "True",
    "false": "False",
    "cannot be a table": "cannot be a list or dictionary",
    "a table": "a dictionary",
    "that table": "that list or dictionary",
    "this table": "this list or dictionary",
    "or table": "or list or dictionary",
    "no table": "no dictionary",
    "a cdata": "a value of that type",
}

_PARTS = re.compile(
    r"""(?P<quoted>(?<!\w)'[^'\n]*'(?!\w))
      | (?P<example>\{\ (?:"[^"]*"|[^{}"]|\{[^{}]*(?:\{[^{}]*\}[^{}]*)*\})*\ \})
      | (?P<string>"[^"\n]*")
      | (?<![\w./-])(?:
          (?P<address>(?:table|function|cdata<[^>]*>):\ 0x\w+)
        | (?P<integer>-?\d+)U?LL
        | (?P<complex>-?[\d.e+-]+[+-][\d.e+-]+)i
        | (?P<method>(?:artifact|kernel|instance|buffer|device):\w+\()(?=.)
        | (?P<word>WORDS)
      )(?:(?<=\()|(?![\w/]|\.\w))""".replace("WORDS", "|".join(map(re.escape, _WORDS))),
    re.VERBOSE,
)
_TOKENS = re.compile(r'"[^"]*"|[{},=]|[^\s{},="]+')


def reword(message: str) -> str:
    """Returns a message of Lua's in Python's terms."""
    if any(words in message for words in _ABOUT_LUA):
        return message
    for lua, python in _ADVICE.items():
        message = message.replace(lua, python)
    return _PARTS.sub(_reword_part, message)


def _reword_part(match: re.Match[str]) -> str:
    text = match[match.lastgroup or 0]
    match match.lastgroup:
        case "quoted":
            is_value = re.fullmatch(r"'(nil|true|false|-?\d+U?LL|\w+: 0x\w+)'", text)
            return reword(text[1:-1]) if is_value else text
        case "example":
            return _example(_TOKENS.findall(text)[::-1])
        case "address":
            return "a function" if text.startswith("function") else "a list, dictionary or array"
        case "complex":
            return f"({text}j)"
        case "method":
            return text.replace(":", ".")
        case "word":
            return _WORDS[text]
    return text


def _example(tokens: list[str]) -> str:
    """Takes one of Lua's values from the end of `tokens`, which are reversed, and spells it as
    Python does. An item without a key, beside items with keys, is a name."""
    token = tokens.pop()
    if token != "{":
        return _WORDS.get(token, token)
    items: list[tuple[str, str]] = []
    while tokens and tokens[-1] != "}":
        key = ""
        if tokens[-2:-1] == ["="]:
            key = tokens.pop()
            key = key[1:-1] if key.startswith("[") else f'"{key}"'
            tokens.pop()
        items.append((key, _example(tokens) if len(tokens) > 1 else ""))
        if tokens[-1:] == [","]:
            tokens.pop()
    del tokens[-1:]
    if not any(key for key, _ in items):
        return "[" + ", ".join(value for _, value in items) + "]"
    name = '"name"'
    spelt = [
        value if (key, value) == ("", "...") else f"{key or name}: {value}" for key, value in items
    ]
    return "{" + ", ".join(spelt) + "}"
