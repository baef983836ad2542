"""The model's own processor, which turns a written chat and its images into the model's keyword arguments."""

import threading
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from djl_neo.errors import InputError
from djl_neo.model.attention import DESCRIBES_MASKS
from djl_neo.model.image import Image, ImageError
from djl_neo.model.sample import ImageInputs, Sample
from djl_neo.model.skeleton import one_line, quietly

_MOST_SIZES = 1024  # numbers in an argument that describes the images. A larger one has a number for each pixel
_REJECTED = "is rejected by the model's processor; check its size, and that no text spells an image's placeholder"


class Processor:
    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        remedy = "copy the model's preprocessor_config.json and processor_config.json there, or leave the images out"
        try:
            with quietly():
                self._native = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except Exception as error:  # of many kinds
            if "torchvision" in str(error).lower():
                remedy = "install torchvision, which the LMI images have"
            raise InputError(f"The processor in {folder} cannot be loaded ({one_line(error)}); {remedy}.") from error
        if not hasattr(self._native, "image_processor"):
            raise InputError(f"{folder} has no processor for images; {remedy}.")
        self.tokenizer = self._native.tokenizer
        template = self._native.chat_template or getattr(self.tokenizer, "chat_template", None)
        if not template:
            raise InputError(f"{folder} has no chat template to place images by; add one, or leave the images out.")
        self.chat_template: str = template["default"] if isinstance(template, dict) else template
        self._lock = threading.Lock()  # each call sets the tokenizer's padding and truncation

    def sample(self, text: str, images: Sequence[Image]) -> Sample:
        """`text` has a placeholder for each image, as the chat template writes them.

        Pixels can take 70 MB an image, so the sample has only their shapes, and a function that makes them again.
        """
        text = text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
        inputs, tokenizer = self._process(text, images), self.tokenizer
        if "token_type_ids" in inputs and not DESCRIBES_MASKS:
            raise InputError("This model attends both ways within an image, which needs transformers 4.53 or later.")
        ids = inputs["input_ids"]
        with self._lock:
            added = Counter(ids[0].tolist()) - Counter(tokenizer.encode(text, add_special_tokens=False, verbose=False))
        for name, value in inputs.items():
            if isinstance(value, torch.Tensor) and value.shape != ids.shape and value.numel() > _MOST_SIZES:
                inputs[name] = value.new_ones(()).expand(value.shape)
        if not (tokens := tuple(added.keys() & tokenizer.added_tokens_decoder.keys())):
            raise ImageError(_REJECTED)
        return Sample(inputs, images=ImageInputs(len(images), tokens, partial(self._process, text, images)))

    def _process(self, text: str, images: Sequence[Image]) -> dict[str, Any]:
        decoded = [image.decode() for image in images]
        try:
            with self._lock, quietly():
                inputs = self._native(text=[text], images=[decoded], add_special_tokens=False, return_tensors="pt")
        except MemoryError:
            raise
        except Exception:  # of many kinds, and its message may quote the text
            raise ImageError(_REJECTED) from None
        inputs.pop("attention_mask", None)  # nothing is padded
        if "token_type_ids" in inputs and not inputs["token_type_ids"].any():  # as some tokenizers give for any text
            del inputs["token_type_ids"]
        return dict(inputs)
