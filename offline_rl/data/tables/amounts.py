"""Numbers that are written with a unit: `25%`, `$1,200.50`, `1.200,50 €`, `3.2 kg`."""

import re
import unicodedata
from typing import NamedTuple

_SYMBOL = "[$€£¥₹₩₽₺₪]"
# Other capitals before a number are more likely a code, such as `SKU 12`.
_CURRENCY_CODE = "USD|EUR|GBP|JPY|CNY|CHF|CAD|AUD|INR|BRL|MXN|SEK|NOK|DKK|PLN"
_AMOUNT = re.compile(
    rf"(?P<before>{_SYMBOL}|{_CURRENCY_CODE})?(?P<gap>\s?)(?P<number>-?\d(?:[\d.,'\s]*\d)?)"
    rf"(?P<after>\s?(?:%|{_SYMBOL})|\s°?[^\W\d_]+(?:/[^\W\d_]+)?)?"
)
# For each decimal mark, the pattern of a number that may have thousands separators.
_NUMBER = {
    ".": re.compile(r"-?(\d+|[1-9]\d{0,2}([,'\s]\d{3})+)(\.\d+)?"),
    ",": re.compile(r"-?(\d+|[1-9]\d{0,2}([.'\s]\d{3})+)(,\d+)?"),
}


class Amount(NamedTuple):
    number: float
    unit: str

    @property
    def is_measure(self) -> bool:
        """Whether its unit is a word, as in `5 mg`. Such text may as well be a label."""
        return not re.fullmatch(f"|%|{_SYMBOL}|{_CURRENCY_CODE}", self.unit)


def parse(text: str) -> Amount | None:
    """The number and unit in `text`, or None if it is no amount. A percentage is divided by 100.

    It looks at this cell alone, so that a policy reads one row just as training read it.
    """
    text = unicodedata.normalize("NFKC", text).strip().replace("\N{MINUS SIGN}", "-")
    # An accountant's ($5) and 5- are -5.
    negative = re.fullmatch(r"\((.*)\)|(.*\d)-", text)
    sign = -1 if negative or text.startswith("-") else 1
    match = _AMOUNT.fullmatch((negative[1] or negative[2] or "") if negative else text.lstrip("+-"))
    if match is None or (match["before"] and match["after"]):
        return None
    unit = (match["before"] or match["after"] or "").strip()
    if not (unit or negative):
        return None
    numbers = {
        mark: float(re.sub(rf"[^-\d{mark}]", "", match["number"]).replace(mark, "."))
        for mark, pattern in _NUMBER.items()
        if pattern.fullmatch(match["number"])
    }
    mark = next(iter(numbers), None) if len(set(numbers.values())) < 2 else _usual_mark(match)
    if mark is None:
        return None
    return Amount(sign * numbers[mark] / (100 if unit == "%" else 1), unit)


def _usual_mark(match: re.Match[str]) -> str | None:
    """Guesses the decimal mark of `1,200` or `1.200`, from where the currency symbol stands."""
    if re.search(_SYMBOL, match["after"] or "") or (match["before"] == "€" and match["gap"]):
        return ","
    return "." if match["before"] or "." in match["number"] else None
