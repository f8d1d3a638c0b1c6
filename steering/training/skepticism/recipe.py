"""What `sextus train-skeptic` can be told."""

from dataclasses import dataclass

from steering.evaluation import DEFAULT_JUDGE


@dataclass(frozen=True)
class Schedule:
    rate: float
    batch: int  # texts or questions in a step, over all processes
    epochs: int = 1
    weight_decay: float = 0.01
    level_boost: float = 0.0  # the rate of the direction that orders the levels, over `rate`


@dataclass(frozen=True)
class Recipe:
    """A `rank` of None trains every weight. `precision` is how often `sure` should be right."""

    rank: int | None = 8
    pretraining: Schedule = Schedule(1e-3, 4)
    tuning: Schedule = Schedule(5e-4, 4, level_boost=40.0)
    length: int = 128  # the text tokens in one piece of the corpus
    window: int = 64  # the last tokens of a question, which get levels
    replay: float = 0.1
    threshold: float = 0.5
    twins: bool = True
    own_answers: bool = True
    precision: float = 0.8
    rows: int | None = None
    text_rows: int | None = None
    pack_tokens: int | None = None
    checkpoint_steps: int = 25
    seed: int = 0
    judge: str = DEFAULT_JUDGE
    device: str = "auto"
    dtype: str = "auto"
