"""A program that renders one chat template: a JSON request on stdin, a JSON reply on stdout.

A template is code from a stranger's file. Jinja2's sandbox keeps it from Python's objects, and a process
of its own lets the kernel bound its time and memory. Nothing of rowloom is imported, to start quickly.
"""

import contextlib
import json
import resource
import sys
import time
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class GenerationTag(Extension):
    """Transformers' `{% generation %}` marks the assistant's text for training, and changes nothing."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def render(source: str, variables: dict[str, Any], max_length: int) -> str:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", GenerationTag]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=raise_exception, strftime_now=time.strftime)
    text = environment.from_string(source).render(variables)
    if len(text) > max_length:
        raise TemplateError(f"it wrote {len(text)} characters, far more than the messages have")
    return text


def main() -> None:
    request = json.load(sys.stdin)
    for kind, limit in ((resource.RLIMIT_CPU, "seconds"), (resource.RLIMIT_AS, "bytes")):
        with contextlib.suppress(ValueError):  # a tighter limit is in force already
            resource.setrlimit(kind, (request[limit], request[limit]))
    try:
        reply = {"text": render(request["source"], request["variables"], request["max_length"])}
    except MemoryError:
        reply = {"error": f"it needs over {request['bytes'] >> 20} MiB of memory"}
    except Exception as error:  # a template can raise anything that Python can
        reply = {"error": str(error)[:300] or type(error).__name__}
    sys.stdout.write(json.dumps(reply))


if __name__ == "__main__":
    main()
