"""Prints what vLLM 0.23's parsers make of replies. It takes a tokenizer's folder, and the samples as JSON."""

import json
import sys

from transformers import AutoTokenizer
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager


def parsed(tokenizer, tools, thinking, text):
    request, reasoning = ChatCompletionRequest(messages=[]), None
    if thinking:
        reasoning, text = ReasoningParserManager.get_reasoning_parser(thinking)(tokenizer).extract_reasoning(
            text, request
        )
    parser = ToolParserManager.get_tool_parser(tools)(tokenizer)
    parser._is_pre_v11 = "[ARGS]" not in (text or "")  # Mistral's parser has this from the tokenizer's version
    found = parser.extract_tool_calls(text or "", request)
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in found.tool_calls]
    return reasoning, found.content if (found.content or "").strip() else None, calls


if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
    print(json.dumps([parsed(tokenizer, *sample) for sample in json.loads(sys.argv[2])]))
