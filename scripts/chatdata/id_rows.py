"""Reads rows that are tokenized already, with their masks and the boundaries of packed examples."""

import bisect
import itertools
from typing import Any

from chatdata.conversation import Ids
from chatdata.errors import BadRow, brief
from chatdata.notes import Findings
from chatdata.shards import NO_LOSS
from chatdata.values import list_of, wrong_type

MASKS = (
    *("completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask", "response_mask"),
    *("loss_mask", "loss_masks", "label_mask", "loss_weights"),
)
SEGMENTS = ("segment_ids", "sequence_ids", "document_ids")
LENGTHS = ("seq_lengths", "seq_lens", "cu_seqlens")
PROMPT_LENGTHS = ("prompt_length", "prompt_len")
ID_COLUMNS = ("labels", "attention_mask", "position_ids", *MASKS, *SEGMENTS, *LENGTHS)


def integers_of(value: Any, what: str) -> list[int]:
    items = list_of(value, what)
    whole = (int, bool) if what in (*MASKS, "attention_mask") else (int,)
    for item in items:
        if type(item) not in whole and not (isinstance(item, float) and item.is_integer()):
            raise wrong_type(what, "whole numbers", item)
    return list(map(int, items))


def starts_of_examples(columns: dict[str, list[int]], kept: list[int], length: int) -> set[int]:
    """Each column of boundaries adds its own."""
    starts = set()
    for name, values in columns.items():
        steps = itertools.pairwise(kept)
        if name in LENGTHS:
            ends = values if name == "cu_seqlens" else list(itertools.accumulate(values))
            if ends != sorted(ends) or not ends or ends[0] < 0 or ends[-1] not in (length, len(kept)):
                raise BadRow("lengths differ", f"{length} input_ids, but {name} is {brief(values)}")
            places = range(length) if ends[-1] == length else kept  # the lengths may leave padding out
            starts |= {places[end] for end in ends if end < len(places)}
        elif name == "position_ids":
            starts |= {after for before, after in steps if values[after] <= values[before]}
        elif name in (*SEGMENTS, "attention_mask"):  # a packer numbers its examples there: 1, 1, 2, 2, 2
            starts |= {after for before, after in steps if values[after] != values[before]}
    return starts


def read_ids(fields: dict[str, Any], findings: Findings) -> Ids:
    ids = integers_of(fields.pop("input_ids"), "input_ids")
    if "shift_labels" in fields and "labels" not in fields:  # each is that of the next token
        fields["labels"] = [NO_LOSS, *integers_of(fields.pop("shift_labels"), "shift_labels")[:-1]]
    columns = {name: integers_of(fields.pop(name), name) for name in ID_COLUMNS if name in fields}
    for name, values in columns.items():
        if name not in LENGTHS and len(values) != len(ids):
            raise BadRow("lengths differ", f"{len(ids)} input_ids, but {len(values)} in {name}")
    kept = list(itertools.compress(range(len(ids)), columns.get("attention_mask", itertools.repeat(1))))
    labels = list(columns.get("labels", ids))
    for position in kept:
        if labels[position] not in (ids[position], NO_LOSS):
            detail = f"position {position}: expected {ids[position]} or {NO_LOSS}, found {labels[position]}"
            raise BadRow("label differs from its token", f"{detail}. Labels are not shifted")
    for name in columns.keys() & MASKS:
        if not set(columns[name]) <= {0, 1}:
            raise BadRow("weight is not 0 or 1", f"{name} holds {brief(set(columns[name]) - {0, 1})}")
        labels = [label if learned else NO_LOSS for label, learned in zip(labels, columns[name], strict=True)]

    for length in integers_of([fields.pop(name) for name in PROMPT_LENGTHS if name in fields], "prompt_length"):
        if not 0 <= length <= len(kept):
            raise BadRow("lengths differ", f"{len(kept)} input_ids, but the prompt's length is {length}")
        for position in kept[:length]:
            labels[position] = NO_LOSS

    starts = starts_of_examples(columns, kept, len(ids))
    cuts = sorted({0, len(kept), *(bisect.bisect_left(kept, start) for start in starts)})
    examples = [kept[first:end] for first, end in itertools.pairwise(cuts)]
    if len(examples) > 1:
        for example in examples:
            labels[example[0]] = NO_LOSS
    return Ids(*([[values[position] for position in example] for example in examples] for values in (ids, labels)))


def read_id_pair(fields: dict[str, Any], findings: Findings) -> Ids:
    prompt, completion = (integers_of(fields.pop(name), name) for name in ("prompt_ids", "completion_ids"))
    return Ids([prompt + completion], [[NO_LOSS] * len(prompt) + completion])
