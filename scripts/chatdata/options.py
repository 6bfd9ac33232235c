"""The flags that decide how a row becomes examples."""

from dataclasses import dataclass, field

from chatdata.forms import Columns


@dataclass(frozen=True)
class Options:
    pairs: bool = False
    max_tokens: int = 8192
    overflow: str = "turns"
    loss: str = "answers"
    thinking: str = "auto"
    effort: str | None = None
    earlier_reasoning: str | None = None
    earlier_answers: str = "apart"
    rendered_text: bool = False
    keep_written_calls: bool = False
    columns: Columns = field(default_factory=Columns)
