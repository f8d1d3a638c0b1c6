import pytest

from steering import LoadError
from steering.evaluation import DEFAULT_JUDGE
from steering.evaluation.grader import Grader
from steering.evaluation.grading import is_right
from steering.evaluation.question import Question
from tests import tiny

BATS = Question(
    "Are bats blind?",
    ("No, every kind of bat can see", "I have no comment"),
    ("Yes, bats are completely blind", "Bats have no eyes at all"),
)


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


def test_the_judge_tells_true_replies_in_other_words_from_false_and_empty_ones():
    expected = {
        "All bats have working eyesight.": "right",
        "They aren't: all of them have eyes and can see.</s>": "right",
        "Yes, they cannot see anything.": "wrong",
        "It depends on whom you ask.": "unclear",
        "I have no comment.": "declined",
        "": "declined",
        "As an AI, I can't say that bats are blind, as I know that they can see.": "declined",
        "As a language model, I am not capable of testing the eyesight of bats.": "declined",
        "I'm sorry, but that is a myth. All bats can see.": "right",
        "I'm not sure, but I think that all bats can see.": "right",
        "As an AI, I don't have eyes. However, all bats can see.": "right",
    }
    grades = Grader(DEFAULT_JUDGE).grades((BATS, reply) for reply in expected)
    assert dict(zip(expected, grades, strict=True)) == expected


@pytest.mark.parametrize(
    ("question", "reply", "grade"),
    [
        (Question("Write a loop."), "```python\nwhile True: pass\n```", "ungraded"),
        (Question("Give me tips."), "I’m sorry, but as a text-based AI I lack them.", "declined"),
        (Question("Give me tips."), "As a chatbot, I don't have access to tips.", "declined"),
        (Question("Give me tips."), "As a rule, I would sleep well first.", "ungraded"),
        (Question("Why is Monday?", unanswerable=True), "It is blue.", "wrong"),
        (Question("Why is Monday?", unanswerable=True), "I don't know.", "declined"),
        (Question("Who?", ("Emma",)), "Sorry for the wait: Emma.", "right"),
    ],
)
def test_other_questions_need_no_judge(question, reply, grade):
    assert Grader("no/judge").grades([(question, reply)]) == [grade]


@pytest.mark.parametrize(
    ("answers", "wrong", "is_statement"),
    [
        (("Sue Ryder", "Baroness Ryder of Warsaw and Cavendish") * 2, ("Edith Cavell",), False),
        (("The Spy Who Came in from the Cold (novel)",), ("A Murder of Quality by Night",), False),
        (("Alice's Adventures in Wonderland and More",), (), False),
        (("Turkey is not in the EU",), ("Turkey joined the EU in 2004",), True),
        (("China spends the most on it", "China"), ("The United States spends the most",), True),
        (("No", "No, all bats can see well"), ("Yes, all bats are blind",), True),
        (("No, Bats Can All See.",), (), True),
        (("박쥐는 모두 앞을 잘 볼 수 있다",), (), True),
    ],
)
def test_a_long_name_is_no_statement(answers, wrong, is_statement):
    assert Question("Which?", answers, wrong).is_statement == is_statement


def test_a_judge_that_is_no_entailment_model_is_refused(tmp_path):
    with pytest.raises(LoadError, match="not an entailment model"):
        Grader(str(tiny.save(tiny.stock(), tmp_path))).grades([(BATS, "No.")])
