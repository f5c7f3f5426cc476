"""Put any embedder's cosines on the one scale of similarity."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from conversational.recall.columns import Scores, Vectors, on_the_scale

# Model-written. Each query is related to its own text, and to none of the others.
CALIBRATION_PAIRS = (
    ("Which instrument do I play?", "I have played the cello since I was nine."),
    ("when does the bakery open", "The bakery on the corner opens at seven, except on Sundays."),
    ("How did we fix the timeout?", "Raising the connection pool to twenty fixed the timeout."),
    ("What size are my boots?", "I take a 43 in boots"),
    ("Who is feeding the goats?", "Our neighbour agreed to feed the goats while we're away."),
    ("Why do leaves turn yellow?", "Yellow leaves usually mean that the soil is too wet."),
    ("my ferry times", "the ferry leaves at 6:40, so I need a taxi first"),
    ("What interest does the loan carry?", "The bank offered us the loan at 4.2 percent."),
    ("Explain how tides work.", "Tides come from the pull of the moon on the oceans."),
    ("Did the dentist find anything?", "Two fillings, according to the dentist."),
    ("What colour did we pick for the hall?", "We're painting the hall sage green."),
    ("who won the chess final", "Great, thanks. She won the chess final in thirty moves!"),
)
# So many standard deviations above unrelated pairs is where the default embedder's measured threshold lies.
_DEVIATIONS = 3.7


class Scale(NamedTuple):
    """Two straight lines: the cosine `unrelated` maps to 0, `related` to 0.5, and 1 to 1."""

    related: float = 0.3
    unrelated: float = 0.0

    def similarity(self, cosines: Scores) -> Scores:
        return on_the_scale(cosines, self.unrelated, self.related, 1)

    @classmethod
    def calibrate(cls, queries: Vectors, texts: Vectors) -> Scale:
        """From the vectors of `CALIBRATION_PAIRS`."""
        cosines = np.einsum("qd,td->qt", queries, texts)
        others = cosines[~np.eye(len(cosines), dtype=bool)]
        related = float(others.mean() + _DEVIATIONS * others.std())
        typical_match = float(np.median(cosines.diagonal()))
        if typical_match > others.mean() + others.std():  # A noisy embedder must still find what it can.
            related = min(related, 0.85 * typical_match + 0.15 * float(others.mean()))
        related = float(np.clip(related, 0.05, 0.98))
        return cls(round(related, 3), round(float(np.clip(others.mean(), 0, related - 0.01)), 3))
