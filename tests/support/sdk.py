"""Checks a request body against an official SDK's request type."""

from collections.abc import Iterator
from functools import cache
from pkgutil import resolve_name

from pydantic import BaseModel, TypeAdapter


@cache
def adapter(request_type):
    """Given by name, since an SDK takes seconds to import, and every test process would wait."""
    return TypeAdapter(resolve_name(request_type))


def conforms(body, request_type):
    """Raises ValueError for a wrong value, or for a key that the type does not know."""
    _compare(body, adapter(request_type).validate_python(body))


def _compare(ours, validated):
    if isinstance(validated, BaseModel):  # a request may also hold a response's own blocks
        known = validated.model_fields_set - (validated.model_extra or {}).keys()
        validated = {key: getattr(validated, key) for key in known}
    if isinstance(ours, dict):
        if unknown := ours.keys() - validated.keys():  # validating drops them
            raise ValueError(f"unknown keys: {unknown}")
        for key, value in ours.items():
            _compare(value, validated[key])
    elif isinstance(validated, list | Iterator):  # an iterable is validated only as it is read
        for pair in zip(ours, validated, strict=True):
            _compare(*pair)
    elif ours != validated:  # validating converts "1" to 1
        raise ValueError(f"{ours!r} should be {validated!r}")
