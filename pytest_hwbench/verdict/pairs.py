"""Which pairs to test at once, so that no end is in two."""

_ALL_PAIRS_UP_TO = 8

Pair = tuple[int, int]


def schedule(count: int) -> list[list[Pair]]:
    """Rounds of disjoint pairs among `count` ends.

    A few ends meet in every pair. Of many, each meets a number of others that grows as the
    logarithm of `count`, which is enough to tell a bad end from a bad partner.
    """
    seats = count + count % 2
    rounds: range | list[int] = range(seats - 1 if count > 1 else 0)
    if count > _ALL_PAIRS_UP_TO:
        rounds = [2**power - 1 for power in range((count - 1).bit_length())]
    return [[pair for pair in _round(seats, turn) if pair[1] < count] for turn in rounds]


def _round(seats: int, turn: int) -> list[Pair]:
    """A round-robin tournament's round, by the circle method."""
    circle = seats - 1
    others = (((turn + n) % circle, (turn - n) % circle) for n in range(1, seats // 2))
    return [(turn, circle), *((min(pair), max(pair)) for pair in others)]
