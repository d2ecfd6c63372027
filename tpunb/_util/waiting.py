"""A time limit that never swallows a cancel, as asyncio.wait_for can before Python 3.12."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


async def within(seconds: float | None, work: Awaitable[T]) -> T:
    future = asyncio.ensure_future(work)
    try:
        await asyncio.wait([future], timeout=seconds)
    finally:
        is_late = future.cancel()
    if is_late:
        raise asyncio.TimeoutError
    return future.result()
