"""The names that a trainer gives its versions."""

import re


class Labels:
    """Tokens carry numbers. Each update gets a number of its own, so that earlier tokens keep theirs."""

    def __init__(self, first: str) -> None:
        self.names, self.unnamed = {0: first}, set[int]()  # an unnamed version shows the name of the one before
        self._highest = 0

    def __getitem__(self, version: int) -> str:
        return self.names.get(version, str(version))

    def number_for(self, name: str | None, current: int) -> int:
        """A name that is a number is that number, unless that or a higher one has been used."""
        number = int(name) if name and re.fullmatch("[0-9]{1,18}", name) else 0
        self._highest = max(self._highest + 1, current + 1, number)
        return self._highest

    def give(self, version: int, name: str | None, previous: int) -> None:
        self.names[version] = self[previous] if name is None else name
        if name is None:
            self.unnamed.add(version)
        else:
            self.unnamed.discard(version)

    def forget(self, version: int) -> None:
        self.names.pop(version, None)
        self.unnamed.discard(version)
