"""Which pages sequences with the same tokens share."""

from steering.engine.pages import PAGE, Pages
from steering.engine.scheduler import Scheduler
from steering.engine.sequence import Run, Sequence

PROMPT = list(range(40))


def queued(scheduler, answer=(), **fields):
    sequence = Sequence(list(PROMPT), **fields)
    sequence.tokens += answer
    sequence.run = Run(len(sequence.tokens) - 1)
    scheduler.waiting.join(sequence, 0)
    return sequence


def step(scheduler):
    spans = scheduler.schedule()
    for span in spans:
        scheduler.record(span)
    return sum(span.stop - span.start for span in spans)


def test_choices_that_arrive_together_share_one_prefill():
    scheduler = Scheduler(Pages(64, lambda *_: None), 8, 256)
    choices = [queued(scheduler) for _ in range(4)]
    assert step(scheduler) + step(scheduler) == len(PROMPT) + 3
    assert scheduler.running == choices


def test_a_resumed_answer_that_will_be_judged_shares_no_page_that_it_may_rewrite():
    scheduler, answer = Scheduler(Pages(64, lambda *_: None), 8, 256), [7] * 3 * PAGE
    finished = queued(scheduler, answer)
    step(scheduler)
    pages = list(finished.pages)
    scheduler.remove(finished)
    resumed = queued(scheduler, answer, scored=True)
    step(scheduler)
    assert set(resumed.pages) & set(pages[:-1]) == {pages[0]}
