"""Cheap questions to the child that stays up with its NVML session open."""

from collections.abc import Callable

from nodeagent.nvidia.nvml import sessions
from nodeagent.nvidia.nvml.sessions import Session


class Watch:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._session: Session | None = None
        self._asked_at: float | None = None
        self.answered_at = float("-inf")

    @property
    def is_open(self) -> bool:
        return bool(self._session and self._session.is_open)

    @property
    def unanswered_since(self) -> float | None:
        return self._asked_at if self.is_open else None

    def open(self, ignored: list[str], may_open: Callable[[], bool]) -> None:
        self._asked_at = None
        self._session = sessions.start(["vitals", *ignored], self._hear, may_open)

    def close(self) -> None:
        if self._session and self._session.is_open:
            self._session.close()

    def _hear(self, _: str) -> None:
        now = self._clock()
        self._asked_at = None
        self.answered_at = now

    def ask(self) -> None:
        """Returns at once. A question that is still open is not asked again."""
        if self._session and self._asked_at is None:
            self._asked_at = self._clock()
            self._session.ask()

    def has_replied(self, seconds: float) -> bool:
        """Wait up to `seconds` for the answer, or for the child's end."""
        return not self._session or self._session.replied.wait(seconds)

    @property
    def answer(self) -> str | None:
        """The answer to the last question, or None if it has none."""
        return self._session.answer if self._session else None
