"""Tokenizes a conversation with one of Mistral's own tokenizers, which use code and have no chat template."""

from typing import Any


def formats_chats_itself(tokenizer: Any) -> bool:
    return type(tokenizer).__name__.startswith("MistralCommon")


def chat_ids(tokenizer: Any, messages: list[dict[str, Any]], tools: list[Any] | None) -> list[int]:
    """The conversation's tokens. A final message from the assistant gets no EOS, as if it were to be continued."""
    known = ("role", "content", "tool_calls", "tool_call_id", "name")
    turns = [{key: message[key] for key in known if message.get(key)} for message in messages]
    answered = turns[-1]["role"] == "assistant"
    return tokenizer.apply_chat_template(turns, tools=tools, continue_final_message=answered, return_dict=False)
