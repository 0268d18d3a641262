"""Formulas as they are written in R's packages, refused with their translation."""

from __future__ import annotations

import re

from mcicjm.errors import ModelError, Problems

_TEXT = re.compile(r"\"[^\"]*\"|'[^']*'")
_BAR = re.compile(r"(?:^|[(~])([^()|~]*?)\s*(\|\|?)\s*([^()|+]*)")
_TRANSLATIONS = {
    r"\bas\.(factor|character|ordered)\s*\(": "For categories, write C(x).",
    r"\brelevel\s*\(": 'For another reference level, write C(x, reference="b").',
    r"\bas\.(numeric|integer|double)\s*\(": "A column of numbers needs no conversion: write x. For "
    'a condition, write I(x > 1) or I(x == "b").',
    r"\b(Boundary\.knots|B)\s*=[^=]": "A spline's boundary knots are boundary=[0, 10].",
    r"\bc\s*\(.*,": "A list of numbers is written as in knots=[1, 3].",
    r"\w::\w": "Leave out the package's name before '::'.",
    r"%in%": 'For one of several labels, write I((x == "a") | (x == "b")).',
    r"`": 'Quote a column\'s name as Q("my column").',
    r"\bSurv\s*\(": "The times and the status are in the Cohort, so an event's formula has only "
    'its terms, as in Event("age + value(y)").',
    r"\b(cluster|frailty)\s*\(": "For a random effect per subject in a hazard, give "
    "Event(..., frailty=True). For a group of subjects, write strata(centre) or C(centre).",
    r"\btt\s*\(": "For an effect that changes with time, write x + x:ns(time, df=2).",
}


def refuse_r_syntax(text: str, owner: str, hazard: bool) -> None:
    plain, problems = _TEXT.sub("''", text[:10_000]), Problems()
    advice = [said for pattern, said in _TRANSLATIONS.items() if re.search(pattern, plain)]
    for said in advice or _of_bars(plain, hazard):
        problems.add(f"The formula {text!r} of {owner!r} is written as in R. {said}", ModelError)
    problems.raise_any()


def _of_bars(plain: str, hazard: bool) -> list[str]:
    """A bar outside any function gives random effects. Inside one, it joins comparisons."""
    depth, masked = 0, ""
    for before, character in zip(" " + plain, plain, strict=False):
        depth += character == "(" and (depth > 0 or before.isalnum())
        masked += "_" if depth else character
        depth -= character == ")" and depth > 0
    advice = []
    for match in _BAR.finditer(masked):
        terms, group = plain[slice(*match.span(1))].strip(), match[3].strip()
        if hazard:
            own = "remove the term and give Event(..., frailty=True)"
            other = f"strata({group}) for a baseline in each, or C({group}) for a hazard ratio"
        else:
            own = f"leave out the bar, and give these terms only as Marker(..., random={terms!r})"
            own += ", whose effects are always correlated" * (match[2] == "||")
            other = f"C({group}) in the fixed formula, for a level in each"
        advice.append(
            f"Random effects are per subject. If {group} is the subjects' id, {own}. If it is a "
            f"group of subjects, such as a centre, it can have no random effect: write {other}."
        )
    return advice
