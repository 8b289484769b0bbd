"""What a training run is told, and which of those settings go together."""

from dataclasses import asdict, dataclass
from typing import Any

from umbel.decisions.prompt_options import QUESTION_FIRST, PromptOptions
from umbel.errors import InputError
from umbel.support.arguments import real_number, whole_number

METHODS = ("head", "lora", "full")
DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
NO_ENCODER = "none"
MAX_UNLABELLED = 6000  # of a longer table, a random sample is learnt from
DEFAULT_TEACHER_ROWS = 200
MIN_TEACHER_ROWS = 10
DEFAULT_RANK = 16
LOOP_RANK = 8
DEFAULT_VALIDATION = 0.1
TUNING_SETTINGS = ("epochs", "learning_rate", "rank", "batch_states", "validation", "checkpointing", "loops")
HEAD_SETTINGS = ("encoder", "teacher", "teacher_rows")
LOOP_SETTINGS = ("block", "supervise", "halting")
COUNTS = ("epochs", "rank", "batch_states", "loops")
RANGES = {"learning_rate": (1e-12, 1e38), "validation": (0.001, 0.5)}


@dataclass(frozen=True)
class Recipe:
    """How to train. Each field is a flag of `umbel train`, and None leaves the choice to the trainer."""

    method: str = "head"
    readout: str | None = None
    epochs: int | None = None
    learning_rate: float | None = None
    rank: int | None = None
    batch_states: int | None = None
    validation: float | None = None
    checkpointing: bool | None = None
    seed: int = 0
    loops: int | None = None
    block: tuple[int, int] | None = None
    supervise: str | None = None
    halting: bool | None = None
    encoder: str | None = None  # a sentence encoder's name, or NO_ENCODER
    teacher: str | bool | None = None  # a model's name, or True for the default model
    teacher_rows: int | None = None

    @property
    def tunes_weights(self) -> bool:
        """Whether it changes the model itself, which needs torch."""
        return self.method != "head"

    @property
    def lora_rank(self) -> int:
        return self.rank or (LOOP_RANK if self.loops else DEFAULT_RANK)

    @property
    def held_out_share(self) -> float:
        return self.validation or DEFAULT_VALIDATION

    def as_record(self) -> dict[str, Any]:
        """The settings that apply to its method, with their defaults filled in."""
        if not self.tunes_weights:
            return {"method": self.method}
        settings = {name: value for name, value in asdict(self).items() if name not in HEAD_SETTINGS}
        return settings | {
            "rank": self.lora_rank,
            "validation": self.held_out_share,
            "supervise": self.supervise or "every",
            "halting": bool(self.halting),
        }

    def check(self, prompt_options: PromptOptions) -> None:
        """Refuses values that are out of range, and settings that rule each other out."""
        if not self.tunes_weights:
            misplaced = self._given(TUNING_SETTINGS)
            if self.readout not in (None, "head"):
                misplaced.append("readout")
            if misplaced:
                raise InputError(f"{_flag(misplaced[0])} applies to --method lora or full only")
        for name in self._given(tuple(RANGES)):
            real_number(_flag(name), getattr(self, name), *RANGES[name])
        for name in self._given(COUNTS):
            whole_number(_flag(name), getattr(self, name), 1)
        whole_number("--seed", self.seed, 0)
        self._check_heads()
        self._check_prompts(prompt_options)
        self._check_loops()

    def _check_heads(self) -> None:
        misplaced = [name for name in self._given(HEAD_SETTINGS) if name != "encoder" or self.encoder != NO_ENCODER]
        if self.tunes_weights and misplaced:
            raise InputError(f"{_flag(misplaced[0])} applies to --method head only")
        for name in ("encoder", "teacher"):
            if getattr(self, name) == "":
                raise InputError(f"{_flag(name)} needs a hub name or a folder, not an empty text")
        if self.teacher_rows is not None:
            if not self.teacher:
                raise InputError("--teacher-rows needs --teacher")
            whole_number("--teacher-rows", self.teacher_rows, MIN_TEACHER_ROWS, MAX_UNLABELLED)

    def _check_prompts(self, prompt_options: PromptOptions) -> None:
        if prompt_options.windows:
            raise InputError("training takes whole states; --windows is for answering")
        trains_plain_labels = self.tunes_weights and self.readout in (None, "labels") and not self.loops
        if prompt_options.layout == QUESTION_FIRST and not trains_plain_labels:
            raise InputError(
                f"--layout {QUESTION_FIRST} trains with --method lora or full and the labels read-out, without --loops"
            )

    def _check_loops(self) -> None:
        if self.loops is None:
            if misplaced := self._given(LOOP_SETTINGS):
                raise InputError(f"{_flag(misplaced[0])} needs --loops")
        elif self.readout not in (None, "labels") or (self.halting and self.supervise == "last"):
            raise InputError("--loops takes the labels read-out only, and --halting needs every loop supervised")

    def _given(self, names: tuple[str, ...]) -> list[str]:
        return [name for name in names if getattr(self, name) is not None]


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
