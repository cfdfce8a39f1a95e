"""Every vendor's cards, by their names."""

from collections.abc import Mapping

from pytest_hwbench.errors import unknown
from pytest_hwbench.registry.devices import Card, drivers


def known_cards() -> dict[str, Card]:
    return {name: card for driver in drivers().values() for name, card in driver.cards.items()}


def models_of(family: str) -> dict[str, Card]:
    """A family's first model of each size of memory, the smallest first."""
    by_size: dict[int, tuple[str, Card]] = {}
    for name, card in known_cards().items():
        if card.family == family:
            by_size.setdefault(card.memory_gib, (name, card))
    return dict(by_size[size] for size in sorted(by_size))


def card_name(given: str, declared: Mapping[str, Card] = {}) -> str:
    """Find a card by its whole name, as `a100-80gb`, or as `a100`, the one with least memory."""
    cards = known_cards() | dict(declared)
    short: dict[str, str] = {}
    for name, card in sorted(known_cards().items(), key=lambda entry: entry[1].memory_gib):
        short.setdefault(card.family, name)
        short.setdefault(f"{card.family}-{card.memory_gib}gb", name)
    found = given if given in cards else short.get(given.lower())
    if found is None:
        raise unknown("device", given, sorted(short))
    return found


def price_of(prices: Mapping[str, float], name: str) -> float | None:
    """That of the card itself, or else of its family, or else the price of any card."""
    card = known_cards().get(name)
    own = (price for given, price in prices.items() if given and card_name(given) == name)
    return next(own, prices.get(card.family if card else "", prices.get("")))
