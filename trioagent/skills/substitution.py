"""Puts an invocation's arguments into a skill's body."""

import re

_ARGUMENT = re.compile(r'(?:"[^"]*"?|[^\s"])+')
_PLACEHOLDER = re.compile(
    r"""\$ARGUMENTS\[(?P<indexed>[0-9]{1,9})\]
      | \$ARGUMENTS\b
      | \$(?P<short>[0-9]{1,9})\b(?![.,][0-9])  # $1.50 and $1,000 are prices
    """,
    re.VERBOSE,
)


def split_arguments(text: str) -> list[str]:
    """Split on whitespace. Double quotes group; single quotes and backslashes are ordinary."""
    return [word.replace('"', "") for word in _ARGUMENT.findall(text)]


def substitute(body: str, arguments: str) -> str:
    """Fill in `$ARGUMENTS`, `$ARGUMENTS[N]` and `$N`. If nothing takes them, append them."""
    arguments = arguments.strip()
    words = split_arguments(arguments)
    taken = False

    def fill(match: re.Match[str]) -> str:
        nonlocal taken
        index = match["indexed"] or match["short"]
        if index and int(index) >= len(words):
            return match[0]
        taken = True
        return words[int(index)] if index else arguments

    text = _PLACEHOLDER.sub(fill, body)  # one pass, so that what is inserted is left alone
    return text if taken or not arguments else f"{text.rstrip()}\n\nARGUMENTS: {arguments}"
