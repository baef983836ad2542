"""Small random vision-language models with their own processors, and pictures for them."""

import base64
import importlib.util
import io
import json
from pathlib import Path

from tests.architectures import save_architecture

# As the tokenizer numbers them, after its 259 others.
MARKS = ("<image>", "<start>", "<end>", "<video>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>")
IMAGE, START, END, VIDEO = range(259, 263)
_QWEN_MARKS = {"image_token_id": IMAGE, "video_token_id": VIDEO}
_QWEN_MARKS |= {"vision_start_token_id": START, "vision_end_token_id": END}
# By name: the settings that images add to those in `ARCHITECTURES`, and what the chat template writes for an image.
VISION_MODELS = {
    "smolvlm": ({"image_token_id": IMAGE}, "<image>"),
    "gemma-3": ({"image_token_index": IMAGE, "boi_token_index": START, "eoi_token_index": END}, "<start>"),
    "mistral-small-3.2": ({"image_token_index": IMAGE}, "<image>"),
    "llama-4": ({"image_token_index": IMAGE}, "<|image|>"),
    **dict.fromkeys(("qwen2.5-vl", "qwen3-vl", "qwen3.5"), (_QWEN_MARKS, "<start><image><end>")),
}
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}] {% for part in message.content %}"
    "{{ 'MARK' if part.type == 'image' else part.text }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
HAS_TORCHVISION = importlib.util.find_spec("torchvision") is not None


def save_vision_model(folder, name="smolvlm", dtype="bfloat16"):
    """Only SmolVLM and Gemma 3 get a processor where torchvision is not installed, since the others need it."""
    import transformers

    changes, mark = VISION_MODELS[name]
    folder = save_architecture(folder, name, dtype, **changes)
    named = {"image_token": "<image>", "boi_token": "<start>", "eoi_token": "<end>", "video_token": "<video>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<|patch|>", "<|image|>"] if name == "llama-4" else list(MARKS), special_tokens=True)
    tokenizer.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=named)
    if processor := _processor(name, tokenizer=tokenizer, chat_template=_TEMPLATE.replace("MARK", mark)):
        processor.save_pretrained(folder)
    return folder


def _processor(name, **shared):
    import transformers as hf

    def images(family, **settings):
        return (getattr(hf, f"{family}ImageProcessorPil", None) or getattr(hf, f"{family}ImageProcessor"))(**settings)

    square, longest = {"height": 56, "width": 56}, {"longest_edge": 56}
    if name == "smolvlm":
        tiles = images("Idefics3", size=longest, max_image_size=longest, do_image_splitting=False)
        return hf.Idefics3Processor(tiles, image_seq_len=4, **shared)
    if name == "gemma-3":
        return hf.Gemma3Processor(images("Gemma3", size=square), image_seq_length=4, **shared)
    if not HAS_TORCHVISION:
        return None
    if name == "mistral-small-3.2":
        marks = {"image_token": "<image>", "image_break_token": "<start>", "image_end_token": "<end>"}
        tiles = images("Pixtral", size=longest, patch_size=14)
        return hf.PixtralProcessor(tiles, patch_size=14, spatial_merge_size=2, **marks, **shared)
    if name == "llama-4":
        return hf.Llama4Processor(hf.Llama4ImageProcessor(size=square, max_patches=2), **shared)
    kind, patch = (hf.Qwen2_5_VLProcessor, 14) if name == "qwen2.5-vl" else (hf.Qwen3VLProcessor, 16)
    return kind(images("Qwen2VL", patch_size=patch), video_processor=hf.Qwen2VLVideoProcessor(), **shared)


def picture(seed=0, size=(56, 56), format="PNG"):
    """The bytes of an image of noise."""
    import numpy
    from PIL import Image

    pixels = numpy.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=numpy.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), format)
    return file.getvalue()


def data_address(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def asking(address, question="What is this?"):
    """OpenAI's form of a user's message with an image."""
    parts = [{"type": "image_url", "image_url": {"url": address}}, {"type": "text", "text": question}]
    return {"role": "user", "content": parts}


def write_pictures(folder, count):
    """A folder of images and questions."""
    (folder := Path(folder)).mkdir(parents=True)
    with open(folder / "questions.jsonl", "w") as file:
        for number in range(count):
            (folder / f"{number}.png").write_bytes(picture(number))
            row = {"image": f"{number}.png", "question": "What is this?", "answer": f"Picture {number}."}
            file.write(json.dumps(row) + "\n")
    return folder
