"""SmolVLM under the whole of DJL Serving, from a folder of images and questions to reading a new picture."""

import io
import json

import pytest
from PIL import Image, ImageDraw, ImageFont

from djl_neo.model.source import ModelSource
from tests.server.folders import configure, stored
from tests.vision_models import asking, data_address

pytestmark = pytest.mark.server

QUESTION = "What is the order number?"


def label(number):
    """A strip, which its processor cuts into 5 tiles where a page would have 13."""
    image = Image.new("RGB", (640, 160), "white")
    ImageDraw.Draw(image).text((20, 60), f"Order {number}", "black", ImageFont.load_default(32))
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_it_builds_from_images_and_reads_one_that_it_has_not_seen(start_server, tmp_path):
    weights = ModelSource("HuggingFaceTB/SmolVLM-256M-Instruct").folder()
    folder = configure(tmp_path / "model", model_id=weights, quantize="awq")
    (data := folder / "calibration").mkdir()
    with open(data / "questions.jsonl", "w") as file:
        for number in range(1375, 9999, 757):
            (data / f"{number}.png").write_bytes(label(number))
            row = {"image": f"{number}.png", "question": QUESTION, "answer": f"The order number is {number}."}
            file.write(json.dumps(row) + "\n")

    server = start_server(folder).ready()
    (checkpoint,) = stored(folder, "checkpoints")
    report = json.loads((checkpoint / "report.json").read_text())
    assert report["verdict"] == "passed"
    assert report["calibration"]["images"] == report["quality"]["images"]["requests"] == 6

    request = {"messages": [asking(data_address(label(4821)), QUESTION)], "temperature": 0, "max_tokens": 16}
    assert "4821" in server.ask(request).json()["choices"][0]["message"]["content"]
