# ruff: noqa: RUF001
"""Reading the answer in a model's text: which option it picks, or its short free answer.

Each way of naming a letter is tried in turn, from the most explicit to the least. The first that the text uses, other
than to reject an option, decides: for its letter, or for none if it names several.
"""

import json
import re
import string
import unicodedata
from collections.abc import Sequence
from contextlib import suppress

from divid.data.spans import parse_spans
from divid.data.values import final_parts

_CONTEXT = 200  # Characters on either side of a letter that can reject it.

_MARKUP = re.compile(r"[*`\"“”「」]|\$(?!\d)|\\[()\[\]]|\\(?:left|right|displaystyle)\b")
_TEXT_COMMAND = re.compile(r"\\(?:text|math|bold|operatorname)[a-z]{0,6} ?\{([^{}]{0,300})\}")
_SPACE_COMMAND = re.compile(r"\\[ ,;:!]|\\q?quad")
_BOX = re.compile(r"\\?(?:boxed|fbox) ?\{((?:[^{}]|\{[^{}]{0,100}\}){0,300})\}")

_ARTICLE = (  # "A man", "I think", "a 3-year-old".
    r"(?:(?<=[AaIi])(?<!ption A) (?!(?:is|and|or|because|as|from|since|fits|seems|must be"
    r"|ist|weil|est|car|parce|es|porque|perché)\b)[a-z]"
    r"|(?<=a) [A-Z\d$'])"
)
_LETTER = rf"(?<![A-Za-zÀ-ɏ\d])([A-Za-z])(?![A-Za-zÀ-ɏ\d_-]|['’.][a-z])(?!{_ARTICLE})"
_OPTION = r"(?i:options?|choices?|letter|opci[oó]n|opção|opzione|optie|вариант|选项|選項|選択肢)"
_NAMED = rf"(?i:(?:the|la|a|die) |l')?(?:{_OPTION}[ :]{{0,2}})?[(\[{{'【]? ?"
_ANSWER = (
    r"(?i:answer|result|choice|(?:right|correct|best) (?:one|fit|match)|antwort|antwoord|r[eé]ponse|respuesta"
    r"|resposta|risposta|odpowiedź|odpověď|svar(?:et)?"
    r"|ответ|відповідь|απάντηση|cevap|答案|回答|解答|正解|答え?|正确选项|选择|选(?!项)|정답|답변?)"
    r"(?i: (?:correcte|correcta|correta|corretta|giusta|final[e]?))?"
    r"(?i: (?:is|would be|should be|must be|ist|lautet|est|es|é|è|to|är|er|это)\b"
    r"| ?(?:应该?|應該?|就)?[是为為选選は은는])?"
    r"[\s:=\-—–、】]{0,4}"
)
_RIGHT = (
    r"(?i:(?:is|seems|looks|must be|would be) (?:\w+ly |therefore |thus )?(?:the )?(?:only |most )?"
    r"(?:correct|right|best|answer|accurate|likely)|(?:best )?(?:fits|matches)|is it\b)"
)
_PICKS = [
    re.compile(_ANSWER + _NAMED + _LETTER),
    re.compile(
        rf"(?i:choos(?:e|ing)|select|pick|go with|ll take|leav(?:es|ing)(?: us with)?(?: only)?)(?i: is)?"
        rf"[\s:]{{1,4}}{_NAMED}{_LETTER}|{_LETTER}[)\]]? {_RIGHT}"
    ),
    re.compile(r"\A[(\[]?([A-Za-z])(?:[)\].:,](?=\s|\Z)|[)\]、。]| ?\n| - |(?= (?i:from) \d| \[))"),
    re.compile(rf"{_OPTION}(?i: is)?[\s:]{{0,4}}\(?{_LETTER}"),
    re.compile(r"(?<![A-Za-z])\(([A-Za-z])\)"),
    re.compile(
        r"(?m)(?:^|(?<=[.!] )|\b(?i:it is|it's|must be|but|so|therefore|thus|hence),? )([A-Za-z])(?:[.)](?= |$)|$)"
    ),
]
_JOINED = r"[)\]]?,? ?(?:n?or|and|oder|und|ou|et|o|y|или|и|[/,&、和或かと]|또는) ?" + _NAMED
_HEDGED = re.compile(rf"{_JOINED}([A-Za-z])(?:[),。]|\.(?![a-z])|$| or | are )", re.MULTILINE)
_MORE_LETTERS = rf"(?:{_JOINED}[A-Za-z](?![A-Za-z])){{0,8}}[)\]]?"
_LIST_LINE = re.compile(r"^\(?([A-Za-z])[).] ", re.MULTILINE)

_NOT = r"(?:\b(?:not|cannot|never)|n['’]t)"
_REJECTS_NEXT = re.compile(
    rf"(?:{_NOT}(?: be| choose| pick| select| go with| (?:think|believe|say)(?: that)?"
    r"(?: it is| it's| the (?:\w+ )?(?:answer|choice|option) is)?)?"
    r"|\b(?:neither|nor|rul(?:e|es|ed|ing) out|(?:eliminat|exclud)(?:e|es|ed|ing)|(?:reject|discard|dismiss)\w{0,3}"
    r"|instead of|rather than|unlike|(?:wrong|incorrect) (?:answer|choice)s?(?: is| are)?)|排除|不是|不选)"
    rf"[ :]{{0,2}}(?:both )?{_NAMED}(?:[a-z]{_JOINED}){{0,8}}$",
    re.IGNORECASE,
)
_IS_WRONG = re.compile(
    rf"{_MORE_LETTERS}[ .:,\-—–(]{{0,4}}(?:(?:is|are|was|seems?|looks?|(?:can|must|would|should) be|ist|est|es|é|è) )?"
    r"(?:\w+ly |also |both |all )?"
    rf"(?:wrong|incorrect|false|ruled out|eliminated|excluded|rejected|(?:is|are|can)?{_NOT} (?:be )?"
    r"(?:correct|right|it\b|the (?:\w+ )?(?:answer|choice|option))|falsch|faus|faux|errad|sbagliat|неверн|неправильн"
    r"|(?:选项)?是?(?:错|錯|不对|不正确)|は間違|では[あな]|[가이은는] ?(?:아[니닙]|틀))",
    re.IGNORECASE,
)
_DOUBT = (
    rf"(?:{_NOT}(?! (?:\w+ )?(?:sure|certain|wrong|incorrect|only))"
    r"|(?<!not )\b(?:no|none|nothing|wrong|incorrect|false|unlikely|less likely|implausible|impossible"
    r"|irrelevant|unrelated|inaccurate|inconsistent|unsupported|absent|missing|misleading|distractor|fails?"
    r"|contradict\w{0,3}|ruled out|eliminated|excluded|rejected)\b|\bout(?=[.,;]|$))"
)
_ITS_CLAUSE = r"(?:(?!\b(?:because|since|as|so|while|whereas|and)\b)[^.,;:!?\n])"
_IS_DOUBTED = re.compile(  # "B does not fit", "B says that he runs, but he never does".
    rf"{_MORE_LETTERS}(?!,? ?\(?(?:but )?not\b| {_RIGHT})"
    rf"(?:[.:]? ?[-—–]?|,? however,|{_ITS_CLAUSE}{{0,120}}, (?:but|yet|which)\b){_ITS_CLAUSE}{{0,120}}?{_DOUBT}",
    re.IGNORECASE,
)
_VERDICT_FOLLOWS = re.compile(  # Other words after "B." are the answer's own, even with a "not" in them.
    rf"{_MORE_LETTERS}(?: (?:is|are|was|does|do|can|could|would|seems?|has)(?:n['’]t|not)?\b| fails| contradicts"
    r"|[.:]? ?[-—–]? ?(?:no[.,]|not (?:shown|seen|visible|present|in the)))",
    re.IGNORECASE,
)
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"  # These scripts put no spaces between words.
_UNIT = (  # For `regex`: a number, a word, or any other sign.
    rf"(?:(?<![\w.])(?:-\.?|\.))?\d+(?:[.,:/–-]\d+)*[^\W{_UNSPACED}]*"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty[ -](?:one|two|three|four|five|six|seven|eight|nine)\b"
    rf"|[零一二两三四五六七八九十百千万]+|[^\W{_UNSPACED}]+(?:['’]t\b)?|\S"
)
_ZERO_DECIMALS = re.compile(r"(?<=\d)\.0{1,2}$")

# What Video-MME's scorer takes out of a text, in its order. Two pairs have run together there, so each of those stays.
_VIDEOMME_OPENINGS = (
    *(f"The {words}" for words in ("best answer is", "correct answer is", "answer is", "answer")),
    *("The best option isThe correct option is", "Best answer:Best option:"),
    *("Answer:", "Option:", "The correct answer", "The correct option"),
)


def parse_choice(text: str, options: Sequence[str]) -> str | None:
    """The letter of the one option that `text` picks, by its letter or by its words. None if it picks none or many."""
    spelt = dict(zip(string.ascii_uppercase, (_words(_plain(option)) for option in options), strict=False))
    return next(filter(None, (_choice(_plain(part), spelt) for part in final_parts(text))), None)


def cgbench_letters(text: str) -> list[str]:
    """The answers that CG-Bench's scorer sees in a text. It gives the mark if any of them is the right letter.

    That is the `result` of the first block of JSON, else every capital from A to H that stands alone, even as a word.
    """
    if block := re.search(r"```json(.*?)```", text, re.DOTALL):
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            return [str(json.loads(re.sub(r"(:\s)([A-Za-z_]\w*)", r'\1"\2"', block[1]))["result"])]
    return re.findall(r"\b[A-H]\b", text)


def videomme_letters(text: str) -> list[str]:
    """The answer that Video-MME's scorer sees in a text: the first capital from A to D, even inside a word."""
    for opening in _VIDEOMME_OPENINGS:
        text = text.replace(opening, "")
    return re.findall("[A-D]", text)[:1]


def mvbench_letters(text: str) -> list[str]:
    """The answers for which MVBench's check passes a text: its first word is a part of `(b)`, or holds that.

    So an empty text, or a lone bracket, passes for every answer.
    """
    word = text.lower().partition(" ")[0]
    marks = {letter: f"({letter.lower()})" for letter in string.ascii_uppercase}
    return [letter for letter, mark in marks.items() if word.replace(".", "") in mark or mark in word]


def _plain(text: str) -> str:
    text = _SPACE_COMMAND.sub(" ", unicodedata.normalize("NFKC", text))
    return _MARKUP.sub("", _TEXT_COMMAND.sub(r"\1", _TEXT_COMMAND.sub(r"\1", text))).strip()


def _words(text: str) -> str:
    return normalise(text).rstrip("。")


def _choice(text: str, spelt: dict[str, str]) -> str | None:
    """`spelt` has each letter's words."""
    if boxed := {letter for box in _BOX.findall(text) if (letter := _in_box(box, spelt))}:
        return boxed.pop() if len(boxed) == 1 else None
    text = _BOX.sub("[]", text)  # Its letters are variables.
    first_line = text.partition("\n")[0]
    stated = re.split(_ANSWER, first_line, maxsplit=1)[-1]
    if letter := _only(text, spelt) or _by_words(first_line, spelt):
        return letter
    if len(stated.split()) > 1 and (letter := _by_words(stated, spelt)):  # Its words may begin with a letter.
        return letter

    # The last place at which each option is called wrong: a model may take an answer back.
    named = (match for match in re.finditer(_LETTER, text) if match[1].upper() in spelt)
    retracted = {match[1].upper(): match.start() for match in named if _is_wrong(text, match.start(), spelt)}

    def stands(place: int, *, labels: bool) -> bool:
        if (letter := text[place].upper()) not in spelt or place <= retracted.get(letter, -1):
            return False
        after = _after(text, place, spelt)
        return not _IS_DOUBTED.match(after) or (labels and not _VERDICT_FOLLOWS.match(after))

    listed = [match.start(1) for match in _LIST_LINE.finditer(text)]
    if len(listed) == len([line for line in text.splitlines() if line.strip()]) > 1:  # The options, gone through.
        left = {text[place].upper() for place in listed if stands(place, labels=False)}
        return left.pop() if len(left) == 1 else None
    for rank, pattern in enumerate(_PICKS):
        places = [match.start(match.lastindex or 0) for match in pattern.finditer(text)]
        places = [place for place in places if stands(place, labels=rank < 3 or text[place - 1] == "\n")]
        if places := [place for place in places if text[place].isupper()] or places:
            hedge = _HEDGED.match(text, places[0] + 1)
            picked = {text[place].upper() for place in places} | ({hedge[1].upper()} & set(spelt) if hedge else set())
            return picked.pop() if len(picked) == 1 else None
    return _by_words(re.split(_ANSWER, first_line)[-1], spelt)


def _in_box(content: str, spelt: dict[str, str]) -> str | None:
    content = re.sub(f"^{_ANSWER}", "", content.strip("{} "))
    labelled = re.fullmatch(r"(\(?[A-Z][).:]) [\w ,'-]+", content)  # Words after the letter, but no sign of a formula.
    return _only(labelled[1] if labelled else content, spelt)


def _only(text: str, spelt: dict[str, str]) -> str | None:
    """The option of a text that is a letter, an option's words, or both, and nothing more."""
    match = re.fullmatch(rf"(?:{_OPTION} )?[(\[]?([A-Za-z])(?:[)\].:。]{{1,2}} ?(.*))?", text)
    if match and (letter := match[1].upper()) in spelt and _words(match[2] or "") in ("", spelt[letter]):
        return letter
    return _by_words(text, spelt)


def _by_words(text: str, spelt: dict[str, str]) -> str | None:
    words = _words(text)
    return next((letter for letter in spelt if words and spelt[letter] == words), None)


def _after(text: str, place: int, spelt: dict[str, str]) -> str:
    """What follows the letter at `place`, less the option's own words, whose "not" rejects nothing."""
    words = spelt[text[place].upper()]
    after = text[place + 1 : place + 1 + len(words) + _CONTEXT]
    own = words and re.match(rf"[)\]]?[.:,]? ?-? ?[(']?{re.escape(words)}(?!\w)[)']?,?", after, re.IGNORECASE)
    return after[own.end() :] if own else after


def _is_wrong(text: str, place: int, spelt: dict[str, str]) -> bool:
    after, rejection = _after(text, place, spelt), _REJECTS_NEXT.search(text[max(0, place - _CONTEXT) : place])
    if rejection and "," in rejection[0] and re.match(rf"[)\]]? {_RIGHT}", after):  # "Unlike A, B fits" is no list.
        return False
    return bool(rejection or _IS_WRONG.match(after))


def normalise(answer: str) -> str:
    """An answer without its capitals, its extra spaces and its closing punctuation."""
    return " ".join(unicodedata.normalize("NFKC", answer).casefold().split()).rstrip(".!")


def holds_answer(text: str, answer: str) -> bool:
    """Whether `text` has all of `answer`, in whole words and whole numbers: "2.5" and "twenty-five" hold no five."""
    import regex

    said, wanted = (
        [_ZERO_DECIMALS.sub("", unit).replace(" ", "-") for unit in regex.findall(_UNIT, plain)]
        for plain in (normalise(each).replace("−", "-") for each in (text, answer))
    )
    return f" {' '.join(wanted)} " in f" {' '.join(said)} "


def parse_answer(text: str, *, grounded: bool = False) -> str | None:
    """A free answer, without the model's thinking and, if `grounded`, without a last line that gives spans."""
    answer = final_parts(text)[0].strip()
    rest, _, last_line = answer.rpartition("\n")
    return (rest.strip() if grounded and rest and parse_spans(last_line) else answer) or None
