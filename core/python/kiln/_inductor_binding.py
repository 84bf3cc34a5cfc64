"""Gives a kernel a cheaper Python binding than Inductor's.

Inductor ends each kernel's source with eighty lines that make its library a Python module. Here
those become one call into kiln_binding.h, which a group of kernels compiles once. A library is
still a module by itself, so PyTorch can load it without kiln.
"""

import hashlib
import re
from pathlib import Path
from typing import Any

HEADER = Path(__file__).with_name("kiln_binding.h")

# These are the digests of the templates that the header is known to behave like.
_KNOWN_TEMPLATES = {
    "b1020f981b803e16ebeec50fe7abc32b",  # PyTorch 2.11
    "1718eb78d56d91bba68d3d2545101107",  # PyTorch 2.14
    "b0d2df00e1721d85a827747caaf3185d",  # PyTorch 2.15 and 2.16
}
_CONVERTERS = {
    "int64_t": "integer_of",
    "long": "integer_of",
    "uintptr_t": "address_of",
    "float": "float_of",
}
_ARGUMENT = re.compile(r"parse_arg<([^<>]+)>\(args, \d+\)")
_BINDING = """
extern "C" __attribute__((visibility("default"))) void *PyInit_kernel() {{
  return kiln_binding::module_of({count}, [](PyObject *const *kiln_args) {{ kernel({arguments}); }});
}}
"""


def digest_of(cache: Any) -> str:
    """Returns a digest of all that one of Inductor's code caches makes its bindings from."""
    names = ("suffix_template", "entry_function", "call_entry_function", "extra_parse_arg")
    parts = [getattr(cache, name, None) for name in names]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def is_known(cache: Any) -> bool:
    return digest_of(cache) in _KNOWN_TEMPLATES


def replace(cache: Any, source: str) -> str | None:
    """Returns a source that needs HEADER, or None if Inductor's binding must stay."""
    if not is_known(cache):
        return None
    start = source.rfind("\n// Python bindings to call")
    parsed = list(_ARGUMENT.finditer(source, start))
    expected = cache.suffix_template.format(
        arg_len=len(parsed),
        call_entry_func=cache.call_entry_function.format(", ".join(each[0] for each in parsed)),
        entry_func=cache.entry_function,
        extra_parse_arg="",
    )
    if source[start:] != expected:
        return None
    arguments = []
    for index, kind in enumerate(each[1] for each in parsed):
        if kind.endswith("*"):
            arguments.append(f"static_cast<{kind}>(kiln_binding::data_of(kiln_args[{index}]))")
        elif kind in _CONVERTERS:
            arguments.append(f"kiln_binding::{_CONVERTERS[kind]}(kiln_args[{index}])")
        else:
            return None
    return source[:start] + _BINDING.format(count=len(parsed), arguments=", ".join(arguments))
