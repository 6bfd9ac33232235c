"""What was done to a row, or left out of it, for the summary."""

from dataclasses import dataclass, field
from enum import Enum


class Note(Enum):
    """Each is counted by row."""

    TRIMMED = "above --max-tokens: lost whole turns from the end"
    CUT = "above --max-tokens: cut"
    SPLIT = "above --max-tokens: split into several examples"
    EARLIER_TOO_LONG = "above --max-tokens: lost an earlier answer, which does not fit with its reasoning"
    PAST_POSITIONS = "longer than the model's max_position_embeddings"
    TOO_LONG = "dropped: above --max-tokens"
    NO_ANSWER_FITS = "dropped: no answer fits in --max-tokens"
    NO_TARGET = "dropped: nothing to learn from"
    BAD_ANSWER = "dropped: marked as not to be learned, by a false `label`, `kto_tag` or loss flag"
    ZERO_LABEL = "with a `label` of 0, taken for a class; if it marks a bad answer, add --column kto_tag=label"
    PREFERENCE = "of preference data: the rejected answer is left out (see --pairs)"
    PAIR_TOO_LONG = "dropped: the two members together are above --max-tokens"
    EQUAL_MEMBERS = "dropped: the chosen and the rejected member are equal"
    PROMPTS_DIFFER = "dropped: the chosen and the rejected member do not share their prompt"
    MEMBER_WITHOUT_TARGET = "dropped: a member has no answer to learn from"
    MEMBER_REWRITTEN = "dropped: the template rewrites an earlier answer of a member (see --earlier-answers)"
    PROMPT_LEFT_OUT = "with a prompt that differs from the question of the whole chat beside it, and is left out"
    UNREAD_TRANSCRIPT = "with a question or an answer that starts with `Human:`, kept as text and not read as turns"
    PROMPT_ENDS_IN_ANSWER = "with a prompt that ends in an answer, which the next one follows as a turn of its own"
    EMPTY_QUESTION = "with an empty question"
    PROMPT_TAUGHT = "with loss on all of a member's ids, its prompt included; labels of -100 take it off"
    CONTEXT_ADDED = "with a context column beside the turns, added to the first question"
    UNPACKED = "with several packed examples, which were taken apart"
    ANSWERS_APART = "made into several examples, since the template rewrites earlier answers (see --earlier-answers)"
    FLAG_ON_PROMPT = "with a loss flag on a turn that is no answer, and gets no loss"
    CONTROL_TOKEN = "with a control token in the text, encoded as plain text"
    STRAY_TAG = "with a stray think tag inside an answer, left as it is"
    EMPTY_ANSWER = "with an empty answer, which teaches the model to stop at once"
    NULL_ARGUMENT = "with a tool argument that is null, which the model will learn to write"
    WRITTEN_CALLS = "with tool calls written as text, now in the template's syntax (see --keep-written-calls)"
    UNREADABLE_CALL = "with a tool call written as text that cannot be read, left as text"
    WRITTEN_TOOLS = "with tools described in the system prompt, now in the template's words"
    OTHER_SYNTAX = "with a system prompt that asks for another syntax of tool calls than the template's"
    RESULT_IN_ANSWER = "with a tool_response inside an answer, now a turn of its own that gets no loss"
    UNMATCHED_RESULT = "with tool results that do not match the calls before them one to one"
    REASONING_OFF = "with reasoning that was removed, since thinking is off"
    REASONING_LOST = "with reasoning that the template leaves out"
    TOOLS_LOST = "with tools or tool calls that the template leaves out"
    TEXT_LOST = "with an answer's text that the template leaves out"
    PROMPT_DIFFERS = "in which the template starts an answer otherwise than its own generation prompt does"
    SETTING_LOST = "with a setting, such as one of chat_template_kwargs, that the template never reads"
    ALSO_TRAINED = "of the validation data also in the training data"
    STRAY_QUOTE = "between stray quotes, read as a line with no quoting (see --quotes)"
    SWALLOWED_LINES = "with a quoted cell whose lines look like rows; if the quotes are text, add --quotes off"


@dataclass
class Findings:
    """Filled while one row is read."""

    notes: set[Note] = field(default_factory=set)
    unused_keys: set[str] = field(default_factory=set)  # of turns and their parts
