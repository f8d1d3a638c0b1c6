"""Answers whose form alone rules out `sure`: those that claim nothing, loop, or break off."""

import re

_SENTENCE_END = re.compile(r"(?<=[.!?。！？])\s+|\n+")
_CODE = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
_COURTESY = re.compile(
    r"(?:(?:hello|hi|hey|good (?:morning|afternoon|evening)|goodbye|thanks|thank you|sure|okay"
    r"|you(?:'re| are) welcome|i(?:'m| am) sorry|sorry|i apologi[sz]e|unfortunately|but|there"
    r"|of course|as an ai(?: language model| assistant)?)\b\W*)*+"
    r"(?:(?:how|what|which|who|where|when|can|could|would|is there|are you|do you (?!know))"
    r"(?:(?!\bknow that\b).)*\?"
    r"|(?:i (?:don't|do not) (?:know|have (?:access|enough|any|that|the|information))"
    r"|i(?: can't| cannot|(?:'m| am) (?:not able|unable) to) (?:help|assist|answer|provide|access)"
    r"|i(?:'m| am) (?:not sure|here to|happy to|glad)|i have no comment"
    r"|(?:the|this) (?:provided )?(?:text|context|document|passage|information)(?: provided)?"
    r" (?:doesn't|does not) (?:explicitly )?(?:say|state|mention|specify|provide|contain|include)"
    r"|(?:please )?(?:let me know|feel free))(?:(?!\b(?:but|however|though)\b)[^;:,])*)?",
    re.IGNORECASE,
)
_FINISHED = re.compile(r"[.!?。！？][\"'”’)*]*(?:\s|$)")
_UNLIKELY_ENDING = -9.0
_LOOP_WIDTH = 4


def claims_nothing(text: str) -> bool:
    """Whether all of it is greeting, refusal, question or code. When in doubt, it is a claim."""
    prose = _CODE.sub("\n", text).replace("’", "'")
    sentences = [each.strip() for each in _SENTENCE_END.split(prose) if each.strip()]
    return all(_COURTESY.fullmatch(each) for each in sentences)


def ends_sentence(piece: str, following: str) -> bool:
    return "\n" in piece or bool(_FINISHED.search(piece) and not following[:1].isalnum())


def loops(tokens: list[int]) -> bool:
    """Whether at least half of the answer, or of its last stretch, repeats itself."""
    for stretch in (tokens, tokens[-64:]):
        runs = list(zip(*(stretch[shift:] for shift in range(_LOOP_WIDTH)), strict=False))
        if len(runs) >= 2 and len(set(runs)) <= len(runs) / 2:
            return True
    return False


def breaks_off(text: str, ending: float, cut: bool) -> bool:
    """Whether it stops inside its first sentence. `ending`: the log-probability of stopping."""
    return not _FINISHED.search(text) and (cut or ending < _UNLIKELY_ENDING)
