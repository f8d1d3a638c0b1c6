"""English text as terms that match across inflections, each with its place in the text."""

import re
import unicodedata
from functools import lru_cache
from typing import Literal, NamedTuple

Kind = Literal["filler", "negation", "word", "name", "number"]

_SENTENCE_END = re.compile(
    r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:Dr|Mr|Ms|St|No)\.)(?<!Mrs\.)\s+|(?<=[。！？])|\n|(?<=\}),"
)
_TOKEN = re.compile(
    r"\d+(?:[.:]\d+|,\d{3})*(?:st|nd|rd|th)?|[\u3040-\u30ff\u4e00-\u9fff]"
    r"|[^\W\d_]+(?:['’][a-z]+)?|[$£€%,;|()]"
)
_FILLER = re.compile(
    "a|an|the|of|in|on|at|to|for|from|by|with|as|into|about|over|under|up|out|off|per|and|or|but|"
    "if|so|than|then|that|this|these|those|there|here|it|its|he|she|his|her|him|they|them|their|"
    "we|us|our|you|your|i|me|my|mine|is|am|are|was|were|be|been|being|do|does|did|done|has|have|"
    "had|having|will|would|can|could|may|might|must|shall|should|what|which|who|whom|whose|when|"
    "where|why|how|many|much|long|often|any|some|each|every|all|also|just|very|such|other|get|"
    "got|need|take|go|goes|come|comes|use|used|using|make|made|give|called|named|name|known|yes|"
    "please|tell|according|based|text|context|passage|document|information|provided|given|answer|"
    "question|say|says|said|state|states|mention|mentioned|true|currently|approximately|around|"
    "kind|type|few|words|sure|while|during|within"
)
_NEGATION = re.compile("no|not|never|cannot|none|nor|neither|without|banned|forbidden|prohibited")
_NUMBERS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen twenty"
)
_ALIKE = (
    "$ £ € cost costs price priced prices fee fees charge charged pay pays paid fare dollars euros",
    "% percent percentage",
    "child children kid kids",
    "weigh weighs weight heavy kg kilograms grams",
    "tall high height",
    "start starts started begin begins began begun",
    "die died death dead",
    "born birth",
    "write wrote written writer author",
    "lead leads led leader",
    "teach teaches taught teacher instructor",
    "build built",
    "win won winner",
    "buy bought purchase acquire acquired",
    "sell sold",
    "keep kept",
    "send sent",
    "film movie",
    "warranty guarantee guaranteed",
    "allow allowed permitted",
    "marry married wife husband spouse",
    "maximum max",
    "minimum min least",
    "big biggest large largest",
    "year yearly annual annually",
    "day daily",
    "phone telephone call ring dial",
)
_SAME = {word: group.split()[0] for group in _ALIKE for word in group.split()}
_SAME |= {word: str(number) for number, word in enumerate(_NUMBERS.split())}
_ENDING = re.compile(r"(?<=\w{3})(?:ies|ied|ing|ed|es|ly|ers?|ors?|ion|(?<!s)s|e|y)$")
_PAUSES = frozenset([*",;|()", "and", "or", "but", "while"])
_PAUSE, _SENTENCE, _PARAGRAPH = 3, 7, 20
_STEM = 6


class Term(NamedTuple):
    stem: str
    kind: Kind
    place: int  # in words, with more for each pause, sentence and paragraph before it
    clause: int
    sentence: int
    paragraph: int

    @property
    def is_content(self) -> bool:
        return self.kind in ("word", "name", "number")

    @property
    def is_value(self) -> bool:
        return self.kind in ("name", "number")


def sentences(text: str) -> list[str]:
    """Lines and JSON records count as sentences."""
    return [part for each in _SENTENCE_END.split(text) if (part := each.strip())]


def terms(text: str) -> list[Term]:
    found, place, clause, sentence = [], 0, 0, 0
    for paragraph, block in enumerate(re.split(r"\n\s*\n", text)):
        for part in sentences(block):
            for index, token in enumerate(_TOKEN.findall(part)):
                if token in _PAUSES:
                    place, clause = place + _PAUSE, clause + 1
                    continue
                place += 1
                found.append(Term(*_read(token, index == 0), place, clause, sentence, paragraph))
            place, clause, sentence = place + _SENTENCE, clause + 1, sentence + 1
        place += _PARAGRAPH
    return found


def content(text: str) -> set[str]:
    return {term.stem for term in terms(text) if term.is_content}


@lru_cache(65536)
def _read(token: str, opens: bool) -> tuple[str, Kind]:
    letters = unicodedata.normalize("NFKD", token.replace("’", "'")).casefold()
    word, _, clitic = "".join(c for c in letters if not unicodedata.combining(c)).partition("'")
    if clitic == "t" or _NEGATION.fullmatch(word):
        return "not", "negation"
    named = token[0].isupper() and not opens and word != "i"
    if not word or (_FILLER.fullmatch(word) and not named):
        return word, "filler"
    word = _SAME.get(word, word)
    if word[0].isdigit():
        number = re.sub(r"[a-z,]|^0+(?=\d)|[.:]00$|(?<=\.\d)0$", "", word)
        return number, "number"
    return _ENDING.sub("", _ENDING.sub("", word))[:_STEM], "name" if named else "word"
