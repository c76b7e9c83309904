"""Divides a model's KV caches into cache groups, so that sliding-window layers can give their pages back.

All groups draw on one pool of pages, as in vLLM. A page holds the layers of any one group, so the groups are made about
as large as group 0, which has the layers with full attention.
"""

from collections import Counter
from collections.abc import Sequence

from rollout.kernels.specs import AttentionSpec

_LEAST_FRACTION = 0.75  # of group 0; fewer layers would leave their pages too empty, so they join it
_MOST_GROUPS = 12  # of one kind of layer, since the host plans every step for each group

_Kind = tuple[int, int]  # a window and a KV width


def _kind_of(spec: AttentionSpec) -> _Kind:
    return spec.sliding_window, spec.kv_width


class CacheGroups:
    """Owns the groups that have been given out. A model uses it while it is built."""

    def __init__(self, specs: Sequence[AttentionSpec], max_positions: int) -> None:
        """`specs` has an entry for each cache that will be declared."""
        self.windows: list[int] = []  # of groups 1, 2 and so on
        self._free_places: dict[_Kind, list[int]] = {}  # the group of each cache that is still to come

        counts = Counter(_kind_of(spec) for spec in specs if 0 < spec.sliding_window < max_positions)
        full_width = sum(spec.kv_width for spec in specs if _kind_of(spec) not in counts)
        for (window, width), count in counts.items():
            ratio = count * width / full_width if full_width else 1
            if ratio >= _LEAST_FRACTION:
                group_size = -(-count // min(round(ratio), _MOST_GROUPS))
                first_group = 1 + len(self.windows)
                self._free_places[window, width] = [first_group + index // group_size for index in range(count)]
                self.windows += [window] * -(-count // group_size)

    def take_group(self, spec: AttentionSpec) -> int:
        """Returns the group of the next cache."""
        places = self._free_places.get(_kind_of(spec))
        return places.pop(0) if places else 0
