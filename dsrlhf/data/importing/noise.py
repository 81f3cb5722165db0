"""How many preference labels are wrong, and which: from votes, or from a judge that has not learned from them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

WARN_ABOVE = 0.12
_CONFIDENT_SHARE, _ENOUGH = 0.2, 50


@dataclass(frozen=True)
class Noise:
    share: float
    suspects: NDArray[np.bool_]  # [pairs]
    basis: str


def noise_from_votes(
    tallies: Mapping[tuple[int, int], int], won: NDArray[np.floating], lost: NDArray[np.floating]
) -> Noise | None:
    """`tallies` counts rows by their votes for each side, with the evenly split rows that made no pair.

    If each vote is wrong with probability e, two of them differ with probability 2e(1 - e).
    """
    meetings = sum(math.comb(a + b, 2) * rows for (a, b), rows in tallies.items())
    if not meetings or not (voted := won > 0).any():
        return None
    differ = min(sum(a * b * rows for (a, b), rows in tallies.items()) / meetings, 0.5)
    wrong = (1 - math.sqrt(1 - 2 * differ)) / 2
    odds = (wrong / (1 - wrong)) ** (won - lost)[voted]
    basis = f"single votes are wrong {wrong:.1%} of the time, judging by how often they differ"
    return Noise(float((odds / (1 + odds)).mean()), lost > 0, basis)


def noise_from_margins(margins: NDArray[np.floating], judge: str) -> Noise | None:
    """`margins` are the judge's scores of `chosen` less those of `rejected`.

    Where it is surest it is taken to be right, so its disagreement there is the noise. Its own mistakes add to that.
    """
    decided = margins[np.isfinite(margins) & (margins != 0)].astype(float)
    if not len(decided):
        return None
    sureness = np.abs(decided)
    count = min(len(decided), max(_ENOUGH, math.ceil(_CONFIDENT_SHARE * len(decided))))
    surest = decided[sureness >= np.sort(sureness)[-count]]
    share = float((surest < 0).mean())
    error = min(2 * math.sqrt(max(share * (1 - share), 1 / len(surest)) / len(surest)), 1)
    basis = f"give or take {error:.1%}; {judge} disagrees so often on its surest {len(surest)} pairs"
    if share + error >= 0.5 and share < 0.75:
        basis += ", which may only mean that it is a poor judge"

    # The judge is right with probability sigmoid(slope * |margin|). A suspect is likelier to be mislabelled than that.
    wrong, sample = min(max(share, 1e-3), 0.499), decided[:: len(decided) // 100_000 + 1]

    def likelihood(slope: float) -> float:
        return float(np.log(wrong + (1 - 2 * wrong) * (1 + np.tanh(slope * sample / 2)) / 2).sum())

    slope = max(np.geomspace(0.1, 100, 61) / np.median(sureness), key=likelihood)
    return Noise(share, slope * margins < -math.log((1 - wrong) / wrong), basis)
