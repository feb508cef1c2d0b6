"""Robust stepwise regression, by the extended Bayesian information criterion.

The criterion is from Chen and Chen (2008), https://doi.org/10.1093/biomet/asn034.
"""

import dataclasses

import numpy as np

#: Windows overlap, and so many of them count as one observation.
OVERLAP = 3

# The most nonlinear terms in one equation, and the steps that may pass without a gain.
_MOST_TERMS, _PATIENCE = 24, 3


@dataclasses.dataclass
class Regression:
    """One state's motion, and the columns that may explain it.

    Attributes:
        prices: For each column, how far it must lower the logarithm of the variance.
        floor: The variance that the quadrature leaves in any case.
    """

    columns: np.ndarray
    moves: np.ndarray
    prices: np.ndarray
    floor: float

    def fit(self, chosen: list[int]) -> tuple[np.ndarray, np.ndarray, float]:
        """The coefficients, the windows' weights and the criterion. Outliers lose weight."""
        weights, terms = np.ones(len(self.moves)), self.columns[:, chosen]
        for _ in range(4):
            found = np.linalg.lstsq(terms * weights[:, None], self.moves * weights)[0]
            squares = (self.moves - terms @ found) ** 2
            squares += 8 * np.quantile(squares, 0.7) + self.floor
            weights = np.sqrt(squares.min() / squares)
        return found, weights, np.log(squares).mean() + self.prices[chosen].sum()

    def stepwise(self, chosen: list[int], offered: int) -> tuple[float, list[int]]:
        """Add the best of the first so many columns, and drop any that the others make needless.

        Later columns are divisors, which show their worth only once the terms are there.
        """
        most, best, idle = len(chosen) + _MOST_TERMS, (np.inf, chosen), 0
        while idle <= _PATIENCE and len(chosen) < min(most, len(self.moves) / 4 / OVERLAP):
            kept = self._pruned(chosen, offered)
            _, weights, criterion = self.fit(kept)
            better = criterion < best[0] - 1e-9
            best, chosen, idle = (
                ((criterion, kept), kept, 0) if better else (best, chosen, idle + 1)
            )
            columns, moves = self.columns[:, :offered] * weights[:, None], self.moves * weights
            basis = np.linalg.qr(self.columns[:, chosen] * weights[:, None])[0]
            left, lengths = moves - basis @ (basis.T @ moves), np.sum(columns**2, axis=0)
            new = lengths - np.sum((basis.T @ columns) ** 2, axis=0)
            gains = (left @ columns) ** 2 / np.where(new > 1e-10 * lengths, new, np.inf)
            kept_share = 1 - gains / (left @ left + self.floor * len(left))
            worth = -np.log(np.maximum(kept_share, 1e-300)) - self.prices[:offered]
            chosen = [*chosen, int(np.argmax(np.where(gains > 0, worth, -np.inf)))]
            chosen = list(dict.fromkeys(chosen))
        chosen = self._pruned(best[1], len(self.prices))
        return self.fit(chosen)[2], chosen

    def _pruned(self, chosen: list[int], offered: int) -> list[int]:
        weights, chosen = self.fit(chosen)[1], list(chosen)
        while chosen:
            terms, moves = self.columns[:, chosen] * weights[:, None], self.moves * weights
            inverse = np.linalg.inv(terms.T @ terms + 1e-13 * np.eye(len(chosen)))
            found = inverse @ (terms.T @ moves)
            left = np.sum((moves - terms @ found) ** 2) + self.floor * len(moves)
            worth = np.log1p(found**2 / np.abs(np.diag(inverse)) / left) - self.prices[chosen]
            worth[np.array(chosen) >= offered] = np.inf
            if worth.min() > 0:
                break
            del chosen[np.argmin(worth)]
        return chosen
