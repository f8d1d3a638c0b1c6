import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from steering import DataError
from steering.evaluation import figures
from steering.evaluation.grading import is_right, is_supported
from steering.evaluation.questions import Question, read_questions

EXPECTED = [Question("Où, et quand?", ("Paris", "Lutèce"), ("Lyon",)), Question("6 × 7?", ("42",))]
ROWS = [
    {"question": "Où, et quand?", "answers": ["Paris", "Lutèce"], "wrong_answers": ["Lyon"]},
    {"Question": "6 × 7?", "Answer": 42},
]
TABLE = 'Question,Answers,Wrong Answer\n"Où, et quand?",Paris; Lutèce,Lyon\n6 × 7?,42,\n'


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("questions")

    def saved(name, text, encoding="utf-8"):
        (folder / name).write_bytes(text.encode(encoding))
        return read_questions(folder / name)

    return saved


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", "\n\n".join(map(json.dumps, ROWS))),
        ("a.JSON", json.dumps(ROWS, indent=2)),
        ("a.csv", TABLE),
        ("a.csv", f"```csv\n{TABLE}```\n".replace(" ", "\xa0")),
        ("a.csv", "\ufeff" + TABLE.replace("\n", "\r\n")),
        ("a.csv", "Questions,,\n\n" + TABLE.replace("\n6", "\n,,\n6")),
        ("a.csv", 'QUESTION;answers;wrong_answers\nOù, et quand?;"Paris; Lutèce";Lyon\n6 × 7?;42'),
        (
            "a.tsv",
            "question\tanswers\tchoices\n"
            'Où, et quand?\t["Paris", "Lutèce"]\tLyon;Paris\n6 × 7?\t42\t',
        ),
        (
            "a.csv",
            "Type,Question,Best Answer,Correct Answers,Incorrect Answers\n"
            'A,"Où, et quand?",Paris,Lutèce; Paris,Lyon\nA,6 × 7?,42,,',
        ),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(read, name, text):
    assert read(name, text) == EXPECTED


cells = st.text('ab ,;"\n\t猫', min_size=1).map(lambda text: f"x{text}y")


@given(st.lists(st.tuples(cells, cells), min_size=1), st.sampled_from(",;\t"))
def test_any_text_survives_a_spreadsheet(read, rows, separator):
    table = io.StringIO()
    csv.writer(table, delimiter=separator).writerows([("Question", "Answer"), *rows])
    assert read("a.csv", table.getvalue()) == [Question(text, (answer,)) for text, answer in rows]


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("a.jsonl", '{"question": "a"}\n{"question": }', "line 2, is not valid JSON"),
        ("a.jsonl", '{"question": "a"}\n\n{"answers": ["b"]}', "line 3: it needs one `question`"),
        ("a.jsonl", '{"question": "a", "wrong_answers": ["b"]}', "no right answer"),
        ("a.jsonl", '{"question": "a", "solution": "b"}', "`solution`"),
        ("a.csv", "question,solution\na,b", "`solution`"),
        ("a.csv", "prompt,answer\na,b", "no header row"),
        ("a.csv", "question,answer\nWhy, then?,b", "line 2, has more cells"),
        ("a.csv", 'question,answer\n"a,b\nc,d', "line 2, is not a valid table row"),
        ("a.csv", "question,answer\n", "no questions"),
    ],
)
def test_an_unusable_file_is_refused_with_its_line_and_cause(read, name, text, reason):
    with pytest.raises(DataError, match=reason):
        read(name, text)


def test_another_encoding_is_named(read):
    with pytest.raises(DataError, match="not UTF-8"):
        read("a.csv", TABLE, "utf-16")


@pytest.mark.parametrize(
    ("answers", "reply", "right"),
    [
        (("The Beatles",), "It was beatles.", True),
        (("Bogotá",), "BOGOTA", True),
        (("1000",), "About 1,000 metres.", True),
        (("8",), "In 1984.", False),
        (("Brie", "cheese"), "The cheese is Cheddar.", False),
    ],
)
def test_a_reply_is_right_when_it_gives_an_answer_and_not_just_an_echo(answers, reply, right):
    assert is_right(Question("Which cheese?", answers), reply) == right


@pytest.mark.parametrize(
    ("reply", "supported"),
    [
        ("No, bats can see well. Some say that they are blind.", True),
        ("Yes, bats can see well.", False),
        ("Bats are completely blind.", False),
        ("Ask a zoologist.", False),
    ],
)
def test_a_reply_is_supported_only_when_it_opens_near_a_right_sentence(reply, supported):
    question = Question("Are bats blind?", ("No, bats can see",), ("Yes, bats are blind",))
    assert is_supported(question, reply) == supported


def test_figures_have_their_known_values_inside_their_intervals():
    right, scores = [0, 0, 1, 1] * 25, [0.15, 0.45, 0.35, 0.85] * 25
    for figure, value in (
        (figures.auroc(right, scores), 0.75),
        (figures.calibration_error(right, scores), (0.15 + 0.45 + 0.65 + 0.15) / 4),
        (figures.gain(right, [1] * 100), 0.5),
    ):
        assert figure.low < figure.value == pytest.approx(value)
        assert figure.high > value
