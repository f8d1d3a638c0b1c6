"""Which models the paper trains, and what each is tested on."""

from typing import Literal, NamedTuple

Method = Literal["VanillaFT", "R-tuning", "SM", "SM-noR", "SM-noT"]
Part = Literal["pararel", "ablations", "sweep", "single", "multi"]

METHODS: tuple[Method, ...] = ("VanillaFT", "R-tuning", "SM")
THRESHOLD = 0.5
SWEEP = (0.2, 0.8)
NONSENSE = "nonsense"
TESTS = {
    "pararel": ("pararel-test-id", "pararel-test-ood"),
    "mmlu": ("mmlu-test-id", "mmlu-test-ood"),
    "wice": ("wice-test",),
    "fever": ("fever-test",),
    "hotpotqa": ("hotpotqa-test",),
}


class Experiment(NamedTuple):
    part: Part
    method: Method
    sets: tuple[str, ...] = ("pararel",)
    threshold: float = THRESHOLD

    @property
    def tests(self) -> list[str]:
        return [name for each in self.sets for name in TESTS[each]]

    @property
    def has_levels(self) -> bool:
        return self.method.startswith("SM")


EXPERIMENTS = (
    *(Experiment("pararel", method) for method in reversed(METHODS)),
    Experiment("ablations", "SM-noT"),
    *(Experiment("sweep", "SM", threshold=each) for each in SWEEP),
    Experiment("ablations", "SM-noR"),
    *(Experiment("single", m, (name,)) for name in TESTS if name != "pararel" for m in METHODS),
    *(Experiment("multi", method, ("mmlu", "wice", "fever")) for method in METHODS),
)
