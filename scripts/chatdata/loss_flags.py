"""Reads the marks with which data says that a turn, or a part of one, is not to be learned."""

from typing import Any

from chatdata.conversation import Unlearned
from chatdata.errors import BadRow, brief
from chatdata.values import fields_of, list_of, truth_of, wrong_type

LEARN_KEYS = (
    *("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable", "learn", "has_loss", "compute_loss", "calculate_loss"),
)
SKIP_KEYS = ("masked", "no_loss", "ignore_loss")
FLAG_KEYS = frozenset([*LEARN_KEYS, *SKIP_KEYS, "mask"])
SPAN_KEYS = ("train_detail", "train_details", "training_detail")


def take_loss_flag(fields: dict[str, Any], what: str) -> bool | None:
    """Whether the turn or the part is to be learned; None if it does not say."""
    verdicts = {"label": fields.pop("label")} if isinstance(fields.get("label"), bool) else {}  # else it may be a class
    for key in sorted(FLAG_KEYS.intersection(fields)):
        if key == "mask":
            raise BadRow("ambiguous loss flag", f"{what}: `mask` is used in both senses. Rename it `train` or `masked`")
        if (value := fields.pop(key)) == "":
            continue
        if (truth := truth_of(value)) is None:
            raise BadRow("weight is not 0 or 1", f"{what}: `{key}` is {brief(value)}")
        verdicts[key] = truth != (key in SKIP_KEYS)
    if len(set(verdicts.values())) > 1:
        raise BadRow("loss flags differ", f"{what}: {' and '.join(verdicts)} contradict each other")
    return next(iter(verdicts.values()), None)


def parse_spans(value: Any, text: str, what: str) -> Unlearned:
    """Axolotl's `train_detail`: only the characters of spans marked `train` are learned. Ends are inclusive."""
    what, learned = f"{what}: train_detail", []
    for item in list_of(value, what):
        fields = fields_of(item, what)
        begin, end, flag = fields.get("begin_offset"), fields.get("end_offset"), take_loss_flag(fields, what)
        if not (isinstance(begin, int) and isinstance(end, int) and 0 <= begin <= end <= len(text)) or flag is None:
            raise wrong_type(what, f"`train`, and a begin_offset and an end_offset below {len(text)}", item)
        if flag:
            learned.append((begin, end + 1))
    gaps, position = [], 0
    for begin, end in [*sorted(learned), (len(text), len(text))]:
        if begin > position:
            gaps.append((position, begin))
        position = max(position, end)
    return Unlearned(text, gaps)
