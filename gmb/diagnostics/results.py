"""The results of memory diagnostics, and their interpretation. Does not import torch."""

from enum import StrEnum
from typing import Annotated, NamedTuple

from pydantic import Field

from gmb.evaluation.metrics import ResultModel

_SELECTIVE_ENTROPY = 0.7
_UNIFORM_ENTROPY = 0.95
_NOTICEABLE_PERCENT = 0.5


class Verdict(StrEnum):
    YES = "Yes"
    NO = "No"
    UNKNOWN = "Unknown"
    UNEVENLY = "Unevenly"
    SLIGHTLY = "A little"
    HARDLY = "Hardly"


class Finding(NamedTuple):
    question: str
    verdict: Verdict
    evidence: str


class SlotStatistics(NamedTuple):
    """The fields of `MemoryDiagnostics` that need no ablation."""

    slots: int
    writes: int | None
    effective_slots_written: float | None
    effective_slots_read: float
    attention_entropy: float


class MemoryDiagnostics(ResultModel):
    """How a memory is written and read, and its effect on predictions. Serializes to the JSON of `gmb memory`.

    `split` and the mIoU fields are None when only sampled patches were measured.
    """

    model_name: Annotated[str, Field(alias="model")]
    split: str | None = None
    slots: int
    """Number of active slots."""
    writes: int | None
    """None for an imported checkpoint, which does not record its writes."""
    effective_slots_written: float | None
    effective_slots_read: float
    attention_entropy: float
    """From 0 (each read selects one slot) to 1 (uniform attention)."""
    miou: Annotated[float | None, Field(alias="mIoU")] = None
    miou_memory_off: Annotated[float | None, Field(alias="mIoU_memory_off")] = None
    miou_random_bank: Annotated[float | None, Field(alias="mIoU_random_bank")] = None
    pixels_changed_memory_off: float
    """Percentage of the valid pixels whose class changes."""
    pixels_changed_random_bank: float

    def get_findings(self) -> list[Finding]:
        """Answer whether the bank is written, whether it is read selectively, and whether predictions depend on it."""
        return [self._assess_writes(), self._assess_reads(), self._assess_effect()]

    def _assess_writes(self) -> Finding:
        question = "Is the bank written?"
        written = self.effective_slots_written
        if written is None:
            return Finding(question, Verdict.UNKNOWN, "This checkpoint has no record of its writes.")
        if written == 0:
            return Finding(question, Verdict.NO, "Nothing was ever written, so it keeps its random initial values.")
        verdict = Verdict.YES if written >= self.slots / 2 else Verdict.UNEVENLY
        evidence = f"Its {self.writes:,} writes went to the equivalent of {written:.1f} of its {self.slots} slots."
        return Finding(question, verdict, evidence)

    def _assess_reads(self) -> Finding:
        entropy = self.attention_entropy
        if entropy <= _SELECTIVE_ENTROPY:
            verdict = Verdict.YES
        elif entropy <= _UNIFORM_ENTROPY:
            verdict = Verdict.SLIGHTLY
        else:
            verdict = Verdict.NO
        evidence = f"The attention's entropy is {entropy:.3f}, where 1 means that every slot is read equally."
        return Finding("Is it read selectively?", verdict, evidence)

    def _assess_effect(self) -> Finding:
        if self.pixels_changed_random_bank >= _NOTICEABLE_PERCENT:
            verdict = Verdict.YES
        elif self.pixels_changed_random_bank or self.pixels_changed_memory_off:
            verdict = Verdict.HARDLY
        else:
            verdict = Verdict.NO
        evidence = (
            f"A random bank changes {self.pixels_changed_random_bank:.3f}% of the pixels, "
            f"and switching the memory off {self.pixels_changed_memory_off:.3f}%."
        )
        return Finding("Does the map depend on it?", verdict, evidence)
