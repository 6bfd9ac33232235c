"""Reads a conversation of ChatGPT's export, which is a tree: an edited question or a new answer starts a branch."""

from typing import Any

from chatdata.errors import BadRow, brief
from chatdata.notes import Findings
from chatdata.values import as_text, fields_of, list_of, take, wrong_type

NOT_CONVERSATION = ("reasoning_recap", "model_editable_context")  # "Thought for 5 seconds", and the memory's state


def path_to(last: Any, nodes: dict[Any, Any]) -> list[Any]:
    """The messages from the root to the node `last`."""
    path: list[Any] = []
    while last is not None:
        if not isinstance(last, str) or last not in nodes or len(path) == len(nodes):
            raise BadRow("broken tree", f"`mapping` has no path from its root to the node {brief(last)}")
        node = fields_of(nodes[last], "a node of `mapping`")
        path.append(node.get("message"))
        last = node.get("parent")
    return [message for message in reversed(path) if message]


def text_in(content: dict[str, Any]) -> str:
    parts = list_of(content["parts"], "parts") if "parts" in content else [take(content, "text", "result", default="")]
    texts = [part if isinstance(part, str) else fields_of(part, "a part").get("text") for part in parts]
    if None in texts:  # speech has its transcript in `text`, and a picture has none
        raise BadRow("part that is not text", f"found {brief(parts[texts.index(None)])}; only text can be trained")
    return "\n".join(map(as_text, filter(None, texts)))


def as_turn(value: Any, findings: Findings) -> dict[str, Any] | None:
    """In OpenAI's form; None for what the conversation does not show."""
    message = fields_of(value, "a message")
    author, content, metadata = (fields_of(message.get(key, {}), key) for key in ("author", "content", "metadata"))
    role, kind, recipient = author.get("role"), content.get("content_type"), message.get("recipient", "all")
    if kind == "user_editable_context":  # the custom instructions
        texts = [content.get("user_profile"), content.get("user_instructions")]
        return {"role": "system", "content": "\n\n".join(map(as_text, filter(None, texts)))}
    if kind == "thoughts":
        texts = [fields_of(thought, kind).get("content") for thought in list_of(content.get(kind), kind)]
        reasoning = "\n\n".join(map(as_text, filter(None, texts)))
        return {"role": role, "reasoning_content": reasoning} if reasoning else None
    if kind in NOT_CONVERSATION:
        findings.unused_keys.add(kind)
        return None
    text = text_in(content)
    if metadata.get("attachments"):
        findings.unused_keys.add("attachments")
    if role == "tool":
        return {"role": role, "content": text, "name": author.get("name")}
    if not text.strip() or (metadata.get("is_visually_hidden_from_conversation") and recipient == "all"):
        return None
    if role == "assistant" and recipient != "all":
        return {"role": role, "tool_calls": [{"name": recipient, "arguments": {"input": text}}]}
    return {"role": role, "content": text}


def chatgpt_turns(nodes: Any, last: Any, findings: Findings) -> list[dict[str, Any]]:
    if not isinstance(nodes, dict):
        raise wrong_type("mapping", "an object", nodes)
    turns = [turn for message in path_to(last, nodes) if (turn := as_turn(message, findings))]
    # ChatGPT adds notes of its own in mid-chat, where templates take no system turn.
    return sorted(turns, key=lambda turn: turn["role"] != "system")
