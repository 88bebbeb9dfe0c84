"""Running a template in Jinja's sandbox, with the filters and globals that transformers gives it."""

import contextlib
import datetime
import json
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from sgl_engram.chat.conversation import ChatError, PromptTooLongError


class SandboxedTemplate:
    """Any thread may use it."""

    def __init__(self, source: str) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
        with _as_chat_error():
            self._template = environment.from_string(source)
            self.variables = jinja2.meta.find_undeclared_variables(environment.parse(source))

    def render(self, variables: Mapping[str, Any], max_characters: int) -> str:
        pieces, length = [], 0
        with _as_chat_error():
            for piece in self._template.generate(variables):
                if (length := length + len(piece)) > max_characters:
                    raise PromptTooLongError
                pieces.append(piece)
        return "".join(pieces)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks what a model is trained on, and renders as its body."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Scope:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


@contextlib.contextmanager
def _as_chat_error() -> Iterator[None]:
    try:
        yield
        return
    except PromptTooLongError:
        raise
    except ChatError as error:
        cause = f"refuses this conversation: {error}"
    except jinja2.TemplateSyntaxError as error:
        cause = f"is not valid Jinja at line {error.lineno}: {error.message}"
    except Exception as error:  # a template can make Python raise anything
        cause = f"failed: {error}"
    raise ChatError(f"The chat template {cause[:1000].encode(errors='replace').decode()}")


def _refuse(message: object) -> NoReturn:
    raise ChatError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **layout: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)
