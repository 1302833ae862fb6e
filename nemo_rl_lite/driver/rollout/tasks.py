"""Coroutines side by side."""

import asyncio
from collections.abc import Coroutine, Sequence
from typing import Any


async def all_of[Result](coroutines: Sequence[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Like `asyncio.gather`, but at the first error it cancels the others, and waits until they have cleaned up."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
