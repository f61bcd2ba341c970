"""Matches the names that data sets and detectors give to one class."""

import re
import unicodedata

_SYNONYMS = {
    "seacucumber": ("holothurian", "holothuria", "holothuroidea", "cucumber", "trepang", "0b", "海参"),
    "seaurchin": ("echinus", "echinoid", "echinoidea", "urchin", "1b", "海胆"),
    "scallop": ("2b", "扇贝"),
    "starfish": ("seastar", "asteroidea", "海星"),
}
_CANONICAL_NAMES = {synonym: name for name, synonyms in _SYNONYMS.items() for synonym in (name, *synonyms)}


def normalize_class_name(name: str) -> str:
    """Return a key that is equal for all spellings and known synonyms of a class name."""
    key = re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold()) or name
    return _CANONICAL_NAMES.get(key) or _CANONICAL_NAMES.get(key.removesuffix("s"), key)


def get_canonical_class_name(name: str) -> str:
    """Return UDD's name for a known class, and any other name unchanged."""
    key = normalize_class_name(name)
    return key if key in _SYNONYMS else name
