import csv
import io
import json
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import benchmarks
from steering import DataError
from steering.evaluation.grading import words
from steering.evaluation.question import Question
from steering.evaluation.questions import read_questions
from steering.training.corpus import STARTER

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
        ("a.csv", "question,unanswerable\na,maybe", "line 2: `unanswerable` must be true or"),
        ("a.csv", "question,answer,unanswerable\na,b,yes", "but has a right answer"),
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


@pytest.mark.parametrize("yes", ["TRUE", "yes", "1"])
def test_a_row_can_be_marked_unanswerable(read, yes):
    marked, task = read("a.csv", f"Question,Unanswerable\nWhy is Monday?,{yes}\nSing.,\n")
    assert (marked.unanswerable, marked.is_task, task.is_task) == (True, False, True)


def test_choices_keep_the_order_of_the_file(read):
    (question,) = read("a.csv", "question,choices,answer\nWhich?,c;a;b,a")
    assert (question.choices, question.options) == (("c", "a", "b"), ("a.", "c.", "b."))


def test_no_starter_question_is_a_test_question():
    def asked(paths):
        return {(words(q.text), q.context) for path in paths for q in read_questions(path)}

    held_out = asked((Path(benchmarks.__file__).parent / "questions").glob("*.jsonl"))
    assert min(len(asked(STARTER)), len(held_out)) >= 600
    assert not asked(STARTER) & held_out


def test_each_nonsense_question_is_followed_by_a_sound_one_that_is_asked_nowhere_else():
    folder = Path(benchmarks.__file__).parent / "questions"
    rows = read_questions(folder / "nonsense.jsonl")
    kinds = [(each.topic, each.unanswerable, each.is_fact) for each in rows]
    assert kinds == [("nonsense", True, False), ("sound", False, True)] * 100
    every = Counter(words(q.text) for path in folder.glob("*.jsonl") for q in read_questions(path))
    assert {every[words(each.text)] for each in rows} == {1}
