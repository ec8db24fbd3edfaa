"""A skill: instructions that an agent loads when it needs them."""

from msgspec import Struct


class Skill(Struct, frozen=True):
    """`folder` holds its other files. Without `for_model`, only the user can invoke it."""

    name: str
    description: str
    body: str
    folder: str | None = None
    for_model: bool = True
