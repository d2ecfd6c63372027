"""The secrets that a slice has come to know, which no save or record may hold."""

from __future__ import annotations

from collections.abc import Iterable

from tpunb._util import credentials, logs
from tpunb._util.credentials import Secret


class Secrets:
    def __init__(self) -> None:
        self._known: dict[Secret, None] = {}  # an earlier value may still be in a variable
        self.set_by_cells: dict[str, str] = {}

    @property
    def answers(self) -> list[str]:
        return [value for name, value in self._known if name == credentials.ANSWER]

    def all(self) -> list[Secret]:
        return list(self._known)

    def long_ones(self) -> list[Secret]:
        return [secret for secret in self._known if len(secret.value) >= credentials.SHORTEST]

    def add(self, secrets: Iterable[Secret]) -> None:
        for secret in secrets:
            self._known[secret] = None
            logs.hide([secret.value])

    def add_answers(self, answers: Iterable[str]) -> None:
        self.add(Secret(credentials.ANSWER, answer) for answer in answers if answer)

    def note_set(self, name: str, value: str) -> None:
        self.set_by_cells[name] = value
        self.add([Secret(name, value)])
