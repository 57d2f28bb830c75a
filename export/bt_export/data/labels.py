"""From labels as people spell them to the model's classes."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from bt_export.recipes.tables import Labels

_GLIOMA_GRADES = ("hgg", "lgg")  # as BraTS names its folders


class Classes:
    """The sorted class names, and which of them each label allows."""

    def __init__(self, labels: Iterable[str], rules: Labels) -> None:
        self._aliases = {_key(alias): _key(name) for alias, name in rules.aliases.items()}
        spellings = {self._resolve(label): label for label, _ in reversed(Counter(labels).most_common())}
        for name in (rules.background, rules.any_lesion, *rules.aliases.values()):
            if _key(name) in spellings:
                spellings[_key(name)] = name
        spellings.pop(_key(rules.rejected), None)  # it allows no class
        self._any_lesion = _key(rules.any_lesion)
        if set(spellings) - {self._any_lesion, _key(rules.background)}:  # otherwise it is a class of its own
            spellings.pop(self._any_lesion, None)
        self._keys = sorted(spellings)
        self.names = tuple(spellings[key] for key in self._keys)
        self.background = spellings.get(_key(rules.background))

    def allowed(self, label: str) -> list[bool]:
        key = self._resolve(label)
        if key == self._any_lesion:
            return [name != self.background for name in self.names]
        return [key == other for other in self._keys]

    def _resolve(self, label: str) -> str:
        return self._aliases.get(_key(label), _key(label))


def allowed_among(classes: Sequence[str], background: str | None, label: str, rules: Labels) -> list[bool]:
    """Which of a trained model's classes a label allows. A model of `tumor` and `notumor` takes a glioma as `tumor`."""
    resolve = Classes((), rules)._resolve
    key, keys, any_lesion = resolve(label), list(map(resolve, classes)), _key(rules.any_lesion)
    if key not in keys and key in _GLIOMA_GRADES:
        key = "glioma"
    if key not in keys and key == any_lesion and background:
        return [name != background for name in classes]
    if key not in keys and key in map(_key, rules.codes) and key != _key(rules.background):
        key = any_lesion
    return [key == other for other in keys]


def _key(label: str) -> str:
    """Letter case, spaces and inner separators don't make a class; a closing sign, as in "IDH-", does."""
    text = unicodedata.normalize("NFKC", label).strip(". ").casefold().replace("tumour", "tumor")
    return text[:-1].translate({ord(separator): None for separator in " _-"}) + text[-1:]
