"""The objective around the place where a search has come to rest.

A model says where to go, and never that a search has arrived. That is settled by these values,
which a saddle, a jump or a wrong model cannot imitate.
"""

import numpy as np

from gpuflow.studies.search.descent import Descent, Searches

VISIBLE = 1000  # times the noise: what the objective should rise by at the outer probes
_NEAR = 0.01  # of the bounds' width; further out, any function may do anything
# At four times the distance, a smooth rise is 16 times as high, a kink 4 times and a jump the same.
_WIDENING, _LEAST_IF_SMOOTH, _LEAST_IF_CONTINUOUS = 4, 8, 1.5


class Surroundings:
    """Probes to both sides along each direction, at two distances and at four times each.

    The inner distance is just beyond the accuracy that is wanted, and the outer is `reach`.
    """

    def __init__(
        self, descent: Descent, searches: Searches, directions: np.ndarray, reach: np.ndarray
    ) -> None:
        """`directions` are (searches, numbers, directions), and `reach` (searches, directions)."""
        self._quest, self._site = quest, site = descent.quest, searches.site
        nearest = np.full(reach.shape, _WIDENING * quest.within)
        self.reach = np.maximum(reach, nearest)
        distances = np.stack([nearest, self.reach], axis=2)
        offsets = np.einsum("snd,sdk,w,z->sdkwzn", directions, distances, [1, _WIDENING], [1, -1])
        places = site.place[:, None, None, None, None] + offsets
        self._shape, self._is_near = places.shape[:-1], distances <= _NEAR
        self._is_cut = ((places < 0) | (places > 1)).any(axis=(3, 4, 5))
        places = places.clip(0, 1).reshape(-1, quest.count)
        rows = np.arange(len(reach)).repeat(len(places) // len(reach))
        guide = {name: x[rows] for name, x in site.guide.items()}
        self._probes = descent.landscape.sample(searches.number[rows], places, guide)
        rises = (self._probes.values - site.values[rows]).reshape(*self._shape, -1)
        is_scalar = quest.goal == "minimize"
        self._spread = (rises[..., 0] if is_scalar else np.linalg.norm(rises, axis=5)).sum(axis=4)
        self._noise = np.linalg.norm(site.noise, axis=1)[:, None, None]

    def is_rough(self, heeds_the_inner: np.ndarray | bool) -> np.ndarray:
        """Whether the values rise as at a jump. `heeds_the_inner` is for each direction."""
        is_heeded, least = self._is_near.copy(), _LEAST_IF_CONTINUOUS
        is_heeded[:, :, 0] &= heeds_the_inner
        if self._quest.goal == "minimize":
            is_heeded &= ~self._is_cut
            # A kink is a minimum of one number, but with more it may be a ridge that still falls.
            least = least if self._quest.count == 1 else _LEAST_IF_SMOOTH
        near, far = self._spread[..., 0], self._spread[..., 1]
        is_rough = is_heeded & (near > VISIBLE / 10 * self._noise) & (far < least * near)
        return np.asarray(is_rough.any(axis=(1, 2)))

    def is_flat(self) -> np.ndarray:
        """Whether there is a direction in which no residual changes."""
        return np.asarray((self._spread[:, :, 1:, 0] <= 4 * self._noise).any(axis=(1, 2)))

    def is_blocked(self) -> np.ndarray:
        is_flagged = ~self._probes.is_good.reshape(self._shape)[:, :, :, 0].all(axis=3)
        return np.asarray((is_flagged & self._is_near).any(axis=(1, 2)))

    def lowest(self) -> tuple[np.ndarray, np.ndarray]:
        """Whether a probe is lower than the search, and the place of the lowest."""
        probes, site, count = self._probes, self._site, self._shape[0]
        heights = np.where(probes.is_good, probes.objective, np.inf).reshape(count, -1)
        places = probes.place.reshape(*heights.shape, -1)[np.arange(count), heights.argmin(axis=1)]
        return heights.min(axis=1) < site.objective - 2 * site.objective_noise, places
