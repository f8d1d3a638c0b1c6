"""How far a context's words bear an answer out. No model is involved."""

import math
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby, pairwise

from steering.skeptic.source import Source
from steering.skeptic.terms import Term, terms

MEASURES = 53

_POLAR = re.compile(
    r"(?:^|[.:,] )(?:is|are|was|were|do|does|did|can|could|will|has|have|may|should)\b[^.:,]*\?",
    re.IGNORECASE,
)
_OPEN = re.compile(r"\b(?:who|what|when|where|which|why|how)\b", re.IGNORECASE)
_COUNTS = re.compile(
    r"\bhow (?!do|does|did|can|is|are|to|should)\w|\bwhat (?:time|year)"
    r"|\b(?:cost|price|fee|number)",
    re.IGNORECASE,
)
_NAMES = re.compile(r"\b(?:who|whom|where|called|named?)\b", re.IGNORECASE)
_REACH = 6.0
_BARE_TERMS = 3
_MOST_PLACES = 64
_MOST_TERMS = 256

Weights = dict[str, float]


class Context:
    """A context's terms, indexed."""

    def __init__(self, text: str) -> None:
        self.terms = terms(text)
        self.content = [term for term in self.terms if term.is_content]
        self.found: dict[str, list[Term]] = defaultdict(list)
        for term in self.content:
            self.found[term.stem].append(term)
        self.found = dict(self.found)
        self.pairs = set(_pairs(self.content))

    def weights(self, some: Iterable[Term]) -> Weights:
        """They sum to 1. Names, numbers and what the context seldom says count for more."""
        raw = {
            term.stem: (1 + term.is_value) / math.sqrt(len(self.found.get(term.stem, "-")))
            for term in some
        }
        total = sum(raw.values())
        return {stem: weight / total for stem, weight in raw.items()}

    def shares(self, weights: Weights, unit: str) -> Counter[int]:
        """How much of `weights` each `sentence` or `paragraph` holds."""
        held: Counter[int] = Counter()
        for stem, weight in weights.items():
            held.update(dict.fromkeys({getattr(t, unit) for t in self.found.get(stem, ())}, weight))
        return held

    def closeness(self, at: Term, weights: Weights) -> float:
        """How near these stems come to one term of the context."""
        total = 0.0
        for stem in weights.keys() & self.found.keys() - {at.stem}:
            index = bisect_left(self.found[stem], at.place, key=lambda term: term.place)
            around = self.found[stem][max(index - 1, 0) : index + 1]
            total += weights[stem] * math.exp(
                -min(abs(t.place - at.place) for t in around) / _REACH
            )
        return total

    def nearest(self, stem: str, weights: Weights) -> Term:
        """The place at which `stem` is closest to these."""
        return max(self.found[stem][:_MOST_PLACES], key=lambda at: self.closeness(at, weights))

    def sentence(self, number: int) -> list[Term]:
        return [term for term in self.terms if term.sentence == number]

    def lacks(self, some: Iterable[Term]) -> set[str]:
        return {term.stem for term in some} - self.found.keys()


def support(source: Source, answer: str) -> list[float]:
    """Stored heads depend on the order."""
    return list(measures(Context(source.context), source.question, answer).values())


def measures(context: Context, question: str, answer: str) -> dict[str, float]:
    asked = [term for term in terms(question) if term.is_content][-_MOST_TERMS:]
    said = terms(answer)
    echoed = {term.stem for term in asked}
    new = [term for term in said if term.is_content and term.stem not in echoed]
    polar = bool(_POLAR.search(question)) and not _OPEN.search(question)
    counts, names = bool(_COUNTS.search(question)), bool(_NAMES.search(question))
    found = {
        "polar": polar,
        "count not given": counts and not polar and all(term.kind != "number" for term in new),
        "name not given": names and all(term.kind != "name" for term in new),
        **_of_question(context, asked),
        **_of_answer(context, said, new),
        **_of_relevance(context, asked, said),
        **_of_sentence(context, asked, said, new, polar),
        **_of_value(context, asked, said[:_MOST_TERMS], new),
        **_of_subject(context, asked, said),
    }
    return {name: float(value) for name, value in found.items()}


def _of_question(context: Context, asked: list[Term]) -> dict[str, float]:
    """Whether the context speaks of what was asked at all."""
    weights, lacking = context.weights(asked), context.lacks(asked)
    pairs = list(_pairs(asked))
    return {
        "nothing asked": not asked,
        "one term asked": len(weights) == 1,
        "asked, lacking": sum(weights[stem] for stem in lacking),
        "asked, any lacking": bool(lacking),
        "asked, two lacking": len(lacking) > 1,
        "asked, value lacking": any(term.is_value and term.stem in lacking for term in asked),
        "asked, first lacking": bool(asked) and asked[0].stem in lacking,
        "asked, last lacking": bool(asked) and asked[-1].stem in lacking,
        "asked, modifier lacking": any(
            a.stem in lacking and b.stem not in lacking for a, b in _adjacent(asked)
        ),
        "asked, pairs held": _share(pair in context.pairs for pair in pairs),
        "asked, best sentence": max(context.shares(weights, "sentence").values(), default=0),
        "asked, best paragraph": max(context.shares(weights, "paragraph").values(), default=0),
    }


def _of_answer(context: Context, said: list[Term], new: list[Term]) -> dict[str, float]:
    """Whether the context holds what the answer adds to the question."""
    lacking = context.lacks(new)
    first = [term for term in new if term.sentence == new[0].sentence]
    by_sentence = [list(some) for _, some in groupby(new, lambda term: term.sentence)]
    claims = [term for term in said if term.is_content]
    return {
        "nothing new": not new,
        "new, lacking": _share(term.stem in lacking for term in new),
        "new, count lacking": math.log1p(min(len(lacking), 8)),
        "new, first sentence lacking": _share(term.stem in lacking for term in first),
        "new, worst sentence": max(
            (_share(term.stem in lacking for term in some) for some in by_sentence), default=0
        ),
        "new, number lacking": any(t.kind == "number" and t.stem in lacking for t in new),
        "new, name lacking": any(t.kind == "name" and t.stem in lacking for t in new),
        "new, value held": any(term.is_value and term.stem not in lacking for term in first),
        "said, pairs held": _share(pair in context.pairs for pair in _pairs(claims)),
    }


def _of_relevance(context: Context, asked: list[Term], said: list[Term]) -> dict[str, float]:
    """Whether the answer takes the question up, or only recites the context."""
    claims, wanted = [term for term in said if term.is_content], context.weights(asked)
    first = [term for term in claims if term.sentence == claims[0].sentence]
    echoed, whole = ({term.stem for term in some} & wanted.keys() for some in (first, claims))
    worded, lacking = len(first) > _BARE_TERMS, context.lacks(asked)
    recited = [pair in context.pairs for pair in _pairs(first)]
    return {
        "bare": len(claims) <= _BARE_TERMS,
        "goes on": len(first) < len(claims),
        "recites": worded and all(recited),
        "asked, not taken up at first": worded * (1 - sum(wanted[stem] for stem in echoed)),
        "asked, never taken up": worded * (1 - sum(wanted[stem] for stem in whole)),
        "asked, lacking and not taken up": worded * sum(wanted[stem] for stem in lacking - whole),
    }


def _of_sentence(
    context: Context, asked: list[Term], said: list[Term], new: list[Term], polar: bool
) -> dict[str, float]:
    """Whether the sentence that the answer draws on is the one that the question is about."""
    first = [term for term in new if term.sentence == new[0].sentence]
    wanted = context.weights(asked)
    asks, gives = (context.shares(each, "sentence") for each in (wanted, context.weights(first)))
    pull = 2 if polar else 0.5
    number = max(sorted({*asks, *gives}), key=lambda n: gives[n] + pull * asks[n], default=-1)
    drawn = context.sentence(number)
    stems = {term.stem for term in drawn}
    paragraph = context.shares(wanted, "paragraph")[drawn[0].paragraph] if drawn else 0
    elsewhere = {stem: wanted[stem] for stem in wanted.keys() & context.found.keys() - stems}
    opening = [term for term in said if term.sentence == 0 or term.place < 16]
    denies = any(term.kind == "negation" for term in opening)
    spoken = context.weights(term for term in [*asked, *first])
    denial = max((context.closeness(t, spoken) for t in drawn if t.kind == "negation"), default=0)
    return {
        "drawn, new held": gives[number],
        "drawn, asked held": asks[number],
        "drawn, asked shortfall": max(asks.values(), default=0) - asks[number],
        "drawn, asked just before": context.shares(elsewhere, "sentence")[number - 1],
        "drawn, asked elsewhere": sum(elsewhere.values()),
        "drawn, asked in paragraph": paragraph,
        "drawn, value elsewhere": any(t.is_value and t.stem not in stems for t in first),
        "drawn, asked value elsewhere": any(t.is_value and t.stem in elsewhere for t in asked),
        "denial, only the answer's": denies and not denial,
        "denial, only the context's": 0 if denies else denial,
        "denial, shared": denial if denies else 0,
        "denial, polar and unlike": polar and denies != bool(denial),
    }


def _of_value(
    context: Context, asked: list[Term], said: list[Term], new: list[Term]
) -> dict[str, float]:
    """Whether the answer's main value, and no other of its kind, stands by the question's words."""
    held = [term for term in new if term.stem in context.found]
    names = ["closeness", "lead", "beaten", "phrase lead", "unexplained", "rival subject"]
    names += ["asked before", "asked in clause", "same neighbour"]
    if not held:
        return {f"value, {name}": 0 for name in names}
    main = min(held, key=lambda t: (t.sentence, t.kind != "number", t.kind != "name"))
    phrase = [term for term in said if term.is_content and term.sentence == main.sentence]
    wanted = context.weights(asked or [term for term in phrase if term.stem != main.stem])
    at = context.nearest(main.stem, wanted)
    known = {term.stem for term in [*asked, *phrase]}
    lead = context.closeness(at, wanted) - _best_rival(context, at, wanted, known)
    worded = context.weights(term for term in [*asked, *phrase] if term.stem != main.stem)
    drawn = [term for term in context.sentence(at.sentence) if term.is_content]
    beside = [term for term in drawn if abs(term.place - at.place) <= _REACH and term != at]
    absent = {term.stem for term in asked if term.is_value} - {term.stem for term in drawn}
    before = {term.stem for term in drawn if 0 < at.place - term.place <= _REACH}
    clause = {term.stem for term in drawn if term.clause == at.clause}
    values = (
        context.closeness(at, wanted),
        lead,
        lead < 0,
        context.closeness(context.nearest(main.stem, worded), worded)
        - _best_rival(context, at, worded, known),
        _share(term.stem not in known for term in beside),
        bool(absent) and any(term.is_value and term.stem not in known for term in drawn),
        sum(wanted.get(stem, 0) for stem in before),
        sum(wanted.get(stem, 0) for stem in clause),
        any(main.stem in pair and pair in context.pairs for pair in _pairs(phrase)),
    )
    return {f"value, {name}": value for name, value in zip(names, values, strict=True)}


def _of_subject(context: Context, asked: list[Term], said: list[Term]) -> dict[str, float]:
    """Whether the context speaks of another thing of the kind: the east gate, and not the west."""
    stems, echoed = {term.stem for term in asked}, {term.stem for term in said}
    unmatched = {b.stem for a, b in _adjacent(asked) if (a.stem, b.stem) not in context.pairs}
    others = (a for a, b in _adjacent(context.content) if b.stem in unmatched)
    return {
        "subject, another": any(t.stem not in stems and t.kind != "number" for t in others),
        "subject, lacking but spoken of": bool(context.lacks(asked) & echoed),
    }


def _best_rival(context: Context, at: Term, weights: Weights, known: Collection[str]) -> float:
    """The closeness of the best placed other term of the same kind."""
    likely = {number for number, _ in context.shares(weights, "sentence").most_common(4)}
    rivals = [
        term
        for term in context.content
        if term.sentence in likely and term.kind == at.kind and term.stem not in known
    ]
    return max((context.closeness(term, weights) for term in rivals[:_MOST_TERMS]), default=0)


def _pairs(some: Sequence[Term]) -> Iterable[tuple[str, str]]:
    return ((a.stem, b.stem) for a, b in pairwise(some) if a.sentence == b.sentence)


def _adjacent(some: Sequence[Term]) -> Iterable[tuple[Term, Term]]:
    return ((a, b) for a, b in pairwise(some) if b.place - a.place == 1)


def _share(outcomes: Iterable[bool]) -> float:
    listed = list(outcomes)
    return sum(listed) / max(len(listed), 1)
