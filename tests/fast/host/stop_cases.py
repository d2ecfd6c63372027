"""Loops of every form, stopped at their fifth launch. It needs no packages, so any Python runs it."""

import asyncio
import sys

from tpunb.host.kernel.lockstep.stop_points import StopPoints

# Each case logs "end" when an iteration is whole. The expected log follows the code.
WHOLE = ["end"] * 5
CASES = {
    "for": ("for i in range(99):\n launch()\n log('end')", WHOLE, "i = 4"),
    "one line": ("for i in range(99): launch(); log('end')", WHOLE, "i = 4"),
    "while": ("n = 0\nwhile n < 99:\n launch()\n n += 1\n log('end')", WHOLE, "n = 5"),
    "while True": ("while True: launch(); log('end')", WHOLE, ""),
    "enumerate": ("for i, c in enumerate('abcdefgh'):\n launch()\n log('end')", WHOLE, "i = 4"),
    "continue": ("for i in range(99):\n launch()\n log('end')\n if i % 2 == 0: continue\n pass", WHOLE, "i = 4"),
    "while with continue": ("n = 0\nwhile n < 99:\n launch()\n n += 1\n log('end')\n if n < 0: continue\n str(n)", WHOLE, "n = 5"),
    "accumulation": ("for step in range(9):\n for micro in range(3): launch()\n log('end')", WHOLE[:2], "step = 1"),
    "accumulation in a call": ("def f():\n for m in range(0, 900, 300): launch()\nfor step in range(9):\n f()\n log('end')", WHOLE[:2], "step = 1"),
    "evaluation": ("for step in range(9):\n launch()\n for b in range(3): launch()\n log('end')", WHOLE[:2], "step = 1"),
    "long evaluation": ("for step in range(9):\n launch()\n for b in range(99 if step else 3): launch()\n log('end')", WHOLE[:1], "step = 1, b = 19, unfinished"),
    "epochs": ("for e in range(9):\n for i in range(99): launch()\n log('end')", [], "e = 0, i = 14, unfinished"),
    "late in an epoch": ("for e in range(9):\n for i in range(500, 999): launch()\n log('end')", [], "e = 0, i = 505, unfinished"),
    "three deep": ("for e in range(9):\n for s in range(99):\n  for m in range(3): launch()\n  log('end')", WHOLE[:2], "e = 0, s = 1, unfinished"),
    "local loop after": ("for i in range(99):\n launch()\n for _ in 'ab': pass\n log('end')", WHOLE, "i = 4"),
    "break": ("for e in range(99):\n while True:\n  launch()\n  if e >= 0: break\n log('end')", WHOLE, "e = 4"),
    "function": ("def f():\n launch()\n return 1\ndef g():\n for i in range(99):\n  f()\n  log('end')\ng()", WHOLE, "i = 4"),
    "generator": ("def g():\n while True: yield launch()\nfor _ in g(): log('end')", WHOLE, ""),
    "comprehension inside": ("for i in range(99):\n [launch() for _ in 'ab']\n log('end')", WHOLE[:3], "i = 2"),
    "comprehension alone": ("[(launch(), log('end')) for _ in 'abcdefgh']", WHOLE, ""),
    "finally": ("try:\n for i in range(99):\n  launch()\n  log('end')\nfinally: log('finally')", [*WHOLE, "finally"], "i = 4"),
    "except": ("try:\n while True: launch(); log('end')\nexcept KeyboardInterrupt:\n log('except'); raise", [*WHOLE, "except"], ""),
    "ends in if": ("try:\n for i in range(99):\n  launch()\n  log('end')\n  if i < 0: log('no')\nfinally: log('finally')", [*WHOLE, "finally"], "i = 4"),
    "with": ("import contextlib\nwith contextlib.ExitStack() as s:\n s.callback(log, 'exit')\n while True:\n  launch()\n  log('end')", [*WHOLE, "exit"], ""),
    "handled error": ("for i in range(99):\n launch()\n try: 1 / 0\n except ZeroDivisionError: pass\n log('end')", WHOLE, "i = 4"),
    "long body": ("for i in range(99):\n launch()\n" + " str(i)\n" * 300 + " log('end')", WHOLE, "i = 4"),
    "await": ("async def f():\n for i in range(99):\n  launch()\n  await asyncio.sleep(0)\n  log('end')\nasyncio.run(f())", WHOLE, "i = 4"),
    "no loop": ("try: pass\nexcept ValueError: pass\ntry:\n launch(); launch(); launch(); launch()\n a, b = (\n  launch(),\n  2)\n log('no')\nfinally: log(b)", [2], ""),
}  # fmt: skip


def check(name):
    code, expected, counters = CASES[name]
    log, points, launches = [], [], []
    stop_points = StopPoints(points.append)

    def on_launch(frame):
        launches.append(1)
        stop_points.stop_after_step(frame, len(launches) - 5, spare=10)

    scope = {"launch": lambda: on_launch(sys._getframe()), "log": log.append, "asyncio": asyncio}
    try:
        exec(compile(code, "<cell>", "exec"), scope)
    except KeyboardInterrupt:
        said = points[0].when.partition("with ")[2] + (points[0].remark and ", unfinished")
        assert (log, said) == (expected, counters), (name, log, points)
    else:
        raise AssertionError(f"{name} was not stopped")
    assert not stop_points.armed and sys.gettrace() is None


if __name__ == "__main__":
    list(map(check, CASES))
