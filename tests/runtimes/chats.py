"""Model-written replies in each layout, tools to go with them, and a tiny model whose tokenizer has their markers."""

import json

from tokenizers import AddedToken, Tokenizer

from tests.tiny_models import make_model

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Zürich"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "now"}},
]
WEATHER, NOW = ("weather", {"city": "Zürich"}), ("now", {})
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for each in documents or [] %}{{ each.text }};{% endfor %}"
    "{% for message in messages %}[{{ message.role }}] {{ message.reasoning_content or '' }}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}"
    "{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}>{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
# Qwen's tokenizer has its markers as plain tokens. The others have special ones, which decoding leaves out.
PLAIN_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SPECIAL_MARKERS = ["<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"]
HARMONY_MARKERS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"]

HERMES = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
HERMES_TWICE = HERMES + '\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"

# The tool parser, the reasoning parser, the model's text; and its reasoning, content and calls.
REPLIES = [
    ("hermes", None, HERMES_TWICE, None, None, [WEATHER, NOW]),
    ("hermes", None, "I will look. " + HERMES, None, "I will look. ", [WEATHER]),
    ("hermes", None, HERMES.removesuffix("</tool_call>"), None, None, [WEATHER]),
    ("hermes", None, "<tool_call>{no}</tool_call>", None, "<tool_call>{no}</tool_call>", []),
    ("hermes", None, " 1 < 2 <tool", None, " 1 < 2 <tool", []),
    ("hermes", "qwen3", "<think>\nHm.\n</think>\n\n" + HERMES, "\nHm.\n", None, [WEATHER]),
    ("hermes", "qwen3", "<think>Hm." + HERMES, "Hm.", None, [WEATHER]),
    ("hermes", "qwen3", "<think>Hm.</think>\n\nSunny.", "Hm.", "\n\nSunny.", []),
    ("hermes", "deepseek_r1", "Hm.</think>Sunny.", "Hm.", "Sunny.", []),
    ("hermes", "deepseek_r1", "<think>Hm, and", "Hm, and", None, []),
    ("llama3_json", None, '{"name": "weather", "parameters": {"city": "Zürich"}}', None, None, [WEATHER]),
    (
        "llama3_json",
        None,
        "<|python_tag|>" + "; ".join(['{"name": "now", "parameters": {}}'] * 2),
        None,
        None,
        [NOW] * 2,
    ),
    ("llama3_json", None, '{"name": "Ada"}', None, '{"name": "Ada"}', []),
    ("mistral", None, '[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Zürich"}}]', None, None, [WEATHER]),
    ("mistral", None, 'So.[TOOL_CALLS]weather[ARGS]{"city": "Zürich"}[TOOL_CALLS]now{}', None, "So.", [WEATHER, NOW]),
    ("mistral", "mistral", "[THINK]Hm.[/THINK]Sunny.", "Hm.", "Sunny.", []),
    ("mistral", "mistral", "Sunny.", None, "Sunny.", []),
    ("openai", None, ANALYSIS + "<|channel|>final<|message|>Sunny.", "Hm.", "Sunny.", []),
    ("openai", None, ANALYSIS + "<|channel|>fin", "Hm.", None, []),
    ("openai", None, "Sunny.", None, "Sunny.", []),
    ("openai", None, ANALYSIS + " to=functions.now<|channel|>commentary json<|message|>{}<|call|>", "Hm.", None, [NOW]),
    (
        *("openai", "openai_gptoss"),
        "<|channel|>commentary<|message|>I will look.<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Zürich"}<|call|>',
        *(None, "I will look.", [WEATHER]),
    ),
]


def make_chat_model(folder, markers=SPECIAL_MARKERS, **config):
    make_model(folder, **{"dtype": "float32", "hidden_size": 64, "intermediate_size": 64} | config)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in PLAIN_MARKERS])
    tokenizer.add_special_tokens(markers)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tools.jinja").write_text(TEMPLATE)
    return folder


def parser_options(tools, reasoning=None):
    options = {"tool_call_parser": tools, "enable_auto_tool_choice": tools and "true", "reasoning_parser": reasoning}
    return {name: value for name, value in options.items() if value} | {"chat_template": "tools.jinja"}


def whole(client, **request):
    """A reply's reasoning, content, calls and finish reason."""
    choice = client.chat.completions.create(**request).choices[0]
    return parts(choice)


def streamed(client, **request):
    """The same, as the client itself puts a stream together."""
    from openai.lib.streaming.chat import ChatCompletionStreamState

    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(stream=True, **request):
        state.handle_chunk(chunk)
    return parts(state.current_completion_snapshot.choices[0])


def parts(choice):
    message = choice.message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    return getattr(message, "reasoning", None), message.content or None, calls, choice.finish_reason
