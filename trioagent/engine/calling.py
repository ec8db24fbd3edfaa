"""A host's functions may be sync or async."""

import inspect
from typing import Any


async def awaited(result: object) -> Any:
    return await result if inspect.isawaitable(result) else result
