"""The languages of a mix. A line of the opening says which is meant, and the player's facts remember it."""

from collections.abc import Mapping, Sequence

from comap_jax.envs.protocol import Facts, Language, TypeFirstLanguage

HEADING = "Game: "


class MixedLanguage(TypeFirstLanguage):
    """An action, a reply or a reward does not say which game it is of, so ask `for_opening` about those."""

    def __init__(self, parts: Mapping[str, Language]) -> None:
        self.parts, self._headed = dict(parts), {HEADING + name: part for name, part in parts.items()}
        self.instructions = "\n".join(f"In {name}: {part.instructions}" for name, part in parts.items())
        self.lists_every_action = all(part.lists_every_action for part in parts.values())
        self._alone = {HEADING + name: MixedLanguage({name: parts[name]}) for name in parts if len(parts) > 1}
        self._only = next(iter(parts.values())) if len(parts) == 1 else Language()

    def for_opening(self, opening: str) -> Language:
        return self._alone.get(self._split(opening)[0], self)

    def opening(self, text: str) -> str:
        heading, part, rest = self._split(text)
        return f"{heading}\n{part.opening(rest)}" if heading else part.opening(rest)

    def goal(self, opening: str) -> str:
        _, part, rest = self._split(opening)
        return part.goal(rest)

    def canonical(self, action: str) -> str:
        return self._only.canonical(action)

    def outdated(self, action: str) -> str:
        return self._only.outdated(action)

    def facts(self, known: Facts, text: str) -> Facts:
        if remembered := self._headed.keys() & known:
            heading, part = min(remembered), self._headed[min(remembered)]
        else:
            heading, part, text = self._split(text)
        return part.facts(known - {heading}, text) | ({heading} if heading else set())

    def refuses(self, text: str) -> bool:
        return any(part.refuses(text) for part in self.parts.values())

    def episode_score(self, rewards: Sequence[float]) -> float:
        return self._only.episode_score(rewards)

    def solved(self, opening: str, known: Facts) -> bool:
        heading, part, rest = self._split(opening)
        return part.judges_success and part.solved(rest, known - {heading})

    @property
    def judges_success(self) -> bool:
        return all(part.judges_success for part in self.parts.values())

    def _split(self, opening: str) -> tuple[str, Language, str]:
        """The heading if there is one, its language, and the game's own text."""
        lines = opening.split("\n")
        at = next((number for number, line in enumerate(lines) if line.strip() in self._headed), None)
        if at is None:
            return "", self._only, opening
        return lines[at].strip(), self._headed[lines[at].strip()], "\n".join(lines[at + 1 :])
