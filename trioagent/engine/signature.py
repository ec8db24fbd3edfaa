"""Reads a tool's schema from its function, and turns a model's arguments into a call of it."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, get_origin

import docstring_parser
import msgspec

from trioagent.engine.context import ToolContext
from trioagent.engine.shapes import Schema, convert, json_schema, loosened, to_builtins


class Signature:
    """Raises `TypeError`, saying what to change, for a function that cannot be a tool."""

    def __init__(self, function: Callable[..., Any], name: str, schema: Schema | None) -> None:
        self._name = name
        self._source = inspect.unwrap(function.func if isinstance(function, partial) else function)
        docstring = docstring_parser.parse(inspect.getdoc(self._source) or "")
        paragraphs = (docstring.short_description, docstring.long_description)
        gap = "\n\n" if docstring.blank_after_short_description else "\n"
        self.description = gap.join(filter(None, paragraphs))

        bound = function.keywords if isinstance(function, partial) else {}  # not the model's to see
        parameters = [
            p for p in inspect.signature(function).parameters.values() if p.name not in bound
        ]
        self.names = {each.name for each in parameters}
        self.context_name: str | None = None
        if parameters and _is_context(self._annotation(parameters[0])):
            self.context_name = parameters.pop(0).name

        self._struct: type[msgspec.Struct] | None = None
        if schema is not None:
            if schema.get("type") != "object":
                raise self._error('its schema must have "type": "object"')
            self.schema = schema
            self.names |= schema.get("properties", {}).keys()
            return
        fields = [self._field(each) for each in parameters]
        self._struct = msgspec.defstruct(
            f"{name}_arguments", fields, kw_only=True, forbid_unknown_fields=True
        )
        self.schema = json_schema(self._struct)
        described = {each.arg_name: each.description for each in docstring.params}
        for each in parameters:
            schema = self.schema["properties"][each.name]
            if description := described.get(each.name):
                schema.setdefault("description", " ".join(description.split()))
            if isinstance(each.default, str | int | float):
                schema["default"] = to_builtins(each.default)

    def bind(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arguments as they will run: as JSON data, and as the function's keywords.

        Raises `ValueError` if they do not fit. The results share nothing with the input.
        """
        data = loosened(to_builtins(arguments), self.schema)
        if self._struct is None:
            if missing := [key for key in self.schema.get("required", ()) if key not in data]:
                raise ValueError(f"Object missing required field `{missing[0]}`")
            return data, to_builtins(data)
        keywords = msgspec.structs.asdict(convert(data, self._struct))
        return to_builtins({key: keywords[key] for key in data}), keywords

    def _annotation(self, parameter: inspect.Parameter) -> Any:
        if not isinstance(parameter.annotation, str):
            return parameter.annotation
        # The deps type of a context is never needed, so it may be imported for typing only.
        if parameter.annotation.partition("[")[0].endswith("ToolContext"):
            return ToolContext
        module = sys.modules.get(getattr(self._source, "__module__", ""))
        scope = getattr(self._source, "__globals__", None) or getattr(module, "__dict__", {})
        try:
            return eval(parameter.annotation, scope)
        except NameError as error:
            raise self._error(
                f"the type of `{parameter.name}` cannot be found ({error}). "
                "Define or import it at the top of the module"
            ) from None

    def _field(self, parameter: inspect.Parameter) -> Any:
        name, annotation = parameter.name, self._annotation(parameter)
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise self._error(
                f"`{parameter}` cannot be passed by name. "
                "List each parameter by name, or give a JSON Schema with schema="
            )
        if annotation is parameter.empty:
            fix = (
                "Use tool(obj.method) on an instance" if name == "self" else f"Write `{name}: str`"
            )
            raise self._error(f"`{name}` has no type annotation. {fix}, for example")
        if _is_context(annotation):
            raise self._error(f"`{name}` is a ToolContext. Make it the first parameter")
        try:
            json_schema(annotation)
        except (TypeError, NameError) as error:
            raise self._error(
                f"the type of `{name}` cannot be used ({error}). Use one that msgspec knows: "
                "str, int, float, bool, a Literal, Enum, list, dict, Struct or dataclass"
            ) from None
        if parameter.default is parameter.empty:
            return name, annotation
        return name, annotation, msgspec.field(default_factory=lambda: parameter.default)

    def _error(self, problem: str) -> TypeError:
        return TypeError(f"{self._name} cannot be a tool: {problem}.")


def _is_context(annotation: Any) -> bool:
    return (get_origin(annotation) or annotation) is ToolContext
