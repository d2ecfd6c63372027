"""The variables that cells have set for JAX's next start, such as XLA_FLAGS. Pure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

_ByHost = dict[int, dict[str, str | None]]  # None unsets


class StartupSettings:
    def __init__(self) -> None:
        self._proven: _ByHost = defaultdict(dict)  # kernels have started with these
        self._untried: _ByHost = defaultdict(dict)

    def note(self, host: int, name: str, value: str | None) -> None:
        self._untried[host][name] = value

    def of(self, host: int) -> dict[str, str | None]:
        return {**self._proven[host], **self._untried[host]}

    def common_to_all(self, host_count: int) -> dict[str, str | None]:
        shared = [self.of(host).items() for host in range(host_count)]
        return {name: value for name, value in shared[0] if all((name, value) in s for s in shared)}

    def accept(self) -> None:
        while self._untried:
            host, settings = self._untried.popitem()
            self._proven[host].update(settings)

    def reject(self) -> list[str]:
        """Drops what no kernel has started with, and returns the names."""
        names = {name for settings in self._untried.values() for name in settings}
        self._untried.clear()
        return sorted(names)

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            for settings in (*self._proven.values(), *self._untried.values()):
                settings.pop(name, None)
