import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score

from steering.evaluation import figures


@settings(max_examples=25)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5)), max_size=40))
def test_areas_equal_scikit_learns_ties_included(rows):
    right, scores = np.array([*rows, (True, 2), (False, 2)]).T
    assert figures.auroc(right, scores).value == pytest.approx(
        roc_auc_score(right, scores), abs=1e-4
    )
    expected = average_precision_score(right, scores)
    assert figures.average_precision(right, scores).value == pytest.approx(expected, abs=1e-4)


def test_figures_have_their_known_values_inside_their_intervals():
    right, scores = [0, 0, 1, 1] * 25, [0.15, 0.45, 0.35, 0.85] * 25
    for figure, value in (
        (figures.auroc(right, scores), 0.75),
        (figures.auroc(right, scores, rival=[0] * 100), 0.25),
        (figures.calibration_error(right, scores), (0.15 + 0.45 + 0.65 + 0.15) / 4),
        (figures.gain(right, [1] * 100), 0.5),
    ):
        assert figure.low < figure.value == pytest.approx(value)
        assert figure.high > value


def test_a_few_successes_do_not_look_certain():
    assert figures.share([True] * 10) == pytest.approx((1, 0.7225, 1), abs=1e-3)
    assert figures.share([]) is None
    assert figures.auroc([1, 1], [0.2, 0.9]) is None


def test_a_calibrated_score_has_its_small_error_inside_the_interval():
    chances = np.repeat(np.arange(10) / 10 + 0.05, 20)
    right = np.tile(np.arange(20) / 20 + 0.025, 10) < chances
    error = figures.calibration_error(right, chances)
    assert error.low == error.value == 0 < error.high


def shares_difference(right, first, second):
    values = [figures.share(right[each]) for each in (first, second)]
    statistics = [figures.share_among(right, each) for each in (first, second)]
    return figures.difference(*values, statistics, len(right))


def test_a_difference_holds_the_truth_as_often_as_it_says_and_gains_from_pairing():
    random, held, widths = np.random.default_rng(0), [], []
    for _ in range(100):
        score = random.random(200)
        right = random.random(200) < score
        gap = shares_difference(right, score > 0.5, score > 0.6)
        held.append(gap.low <= 0.05 <= gap.high)
        widths.append(gap.high - gap.low)
    assert 0.9 <= np.mean(held) < 1
    assert np.mean(widths) < 0.12  # unpaired, it would be 0.24


def test_five_in_five_is_not_clearly_better_than_four_fifths():
    right = np.arange(200) % 5 > 0
    gap = shares_difference(right, np.ones(200, bool), right & (np.arange(200) < 7))
    assert gap.low < 0 < gap.value == pytest.approx(0.2)
