"""Mistral's own tokenizers, which turn a conversation into tokens by code and have no template."""

from typing import Any


def formats_chats_itself(tokenizer: Any) -> bool:
    return type(tokenizer).__name__.startswith("MistralCommon")


def chat_ids(tokenizer: Any, messages: list[dict[str, Any]], tools: list[Any] | None) -> list[int]:
    """After a last message from the assistant they end without EOS, as it would be continued."""
    known = ("role", "content", "tool_calls", "tool_call_id", "name")
    turns = [{key: message[key] for key in known if message.get(key)} for message in messages]
    answered = turns[-1]["role"] == "assistant"
    return tokenizer.apply_chat_template(turns, tools=tools, continue_final_message=answered, return_dict=False)
