"""A program that renders chat templates: for each line of JSON on stdin, one on stdout.

A template is code from a stranger's file. Jinja2's sandbox keeps it from Python's objects, and a process
of its own lets the kernel bound its time and memory. Nothing of rowloom is imported, to start quickly.
"""

import contextlib
import functools
import json
import resource
import signal
import sys
import time
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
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


@functools.lru_cache(maxsize=4)
def compile_template(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", GenerationTag]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=raise_exception, strftime_now=time.strftime)
    return environment.from_string(source)


def answer(request: dict[str, Any]) -> dict[str, str]:
    try:
        text = compile_template(request["source"]).render(request["variables"])
    except MemoryError:
        return {"error": f"it needs over {request['bytes'] >> 20} MiB of memory"}
    except Exception as error:  # a template can raise anything that Python can
        return {"error": str(error)[:300] or type(error).__name__}
    if len(text) > request["max_length"]:
        return {"error": f"it wrote {len(text)} characters, far more than the messages have"}
    return {"text": text}


def main() -> None:
    usual_limit, ceiling = resource.getrlimit(resource.RLIMIT_AS)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, even inside a long C call
    for line in sys.stdin:
        request = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, request["seconds"])
        with contextlib.suppress(ValueError):  # a tighter limit is in force already
            resource.setrlimit(resource.RLIMIT_AS, (request["bytes"], ceiling))
        reply = answer(request)
        resource.setrlimit(resource.RLIMIT_AS, (usual_limit, ceiling))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
