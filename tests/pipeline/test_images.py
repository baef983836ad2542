"""A vision-language model from a folder of images and questions to its answers."""

import io
import json
import shutil
import subprocess
import sys

import PIL.Image
import pytest
import torch
import transformers

from djl_neo.runtimes.embedded.endpoint import Endpoint, RequestError
from djl_neo.runtimes.embedded.model import load_model
from djl_neo.runtimes.serving import ServingOptions
from djl_neo.store.digests import hash_file
from tests.command_line import configure, contents
from tests.tiny_models import without_bfloat16
from tests.vision_models import asking, data_address, picture, save_vision_model, write_pictures


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture
def model(original, tmp_path):
    folder = shutil.copytree(original, tmp_path / "model")
    write_pictures(folder / "calibration", 12)
    return configure(folder, rounding="nearest", calib_size=6, eval_size=1)


def inputs_for(folder, number, answer=""):
    text = f"<s>[user] <image>What is this?</s>[assistant] {answer}"
    image, processor = PIL.Image.open(io.BytesIO(picture(number))), transformers.AutoProcessor.from_pretrained(folder)
    inputs = processor(text=[text], images=[[image]], add_special_tokens=False, return_tensors="pt")
    return {name: value for name, value in inputs.items() if name != "token_type_ids"}


def whole(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, torch_dtype=torch.float32)


@torch.no_grad()
def test_each_image_meets_the_tower_once_and_the_loss_is_the_whole_models(run, model, monkeypatch):
    without_bfloat16(monkeypatch)
    tower, passes = transformers.models.idefics3.modeling_idefics3.Idefics3VisionTransformer, []
    forward = tower.forward
    monkeypatch.setattr(tower, "forward", lambda *args, **kwargs: passes.append(1) or forward(*args, **kwargs))
    rows = [{"image": f"{n}.png", "question": "What is this?", "answer": f"Item {n}."} for n in range(8)]
    for number, row in enumerate(rows):
        (model / row["image"]).write_bytes(picture(20 + number))
    (model / "held-out.json").write_text(json.dumps(rows))
    built = run("build", model, eval_dataset="held-out.json", quantize="gptq", rounding="thorough", head_format="int8")
    assert len(passes) == 6 + 8
    report, quantized, reference = built.json["report"], load_model(built.checkpoint, torch.float32), whole(model)
    quantized.load_tower()
    losses = []
    for number in range(8):
        inputs = inputs_for(model, 20 + number, f"Item {number}.</s>")
        p, q = (each(**inputs).logits[0, -9:-1].log_softmax(-1) for each in (reference, quantized.native))
        losses.append((p.exp() * (p - q)).sum(-1))
    images = report["quality"]["images"]
    assert (report["calibration"]["images"], images["requests"], images["tokens"]) == (6, 8, 64)
    assert images["kl"] == pytest.approx(float(torch.cat(losses).mean()), rel=0.05)
    assert "8 requests had images" in built.log and "text alone" not in str(report["notes"])
    assert not any(name.endswith(".png") for name in contents(built.deployment))


def test_a_warm_start_needs_no_pass_over_the_rows_and_a_changed_image_is_a_miss(run, model, monkeypatch):
    run("build", model)
    monkeypatch.setattr("djl_neo.calibration.dataset.has_images", None)  # which a pass over the rows would call
    assert run("build", model).json["cached"]["checkpoint"]
    warm = "import sys; from djl_neo import cli; assert not cli.main(sys.argv[1:]) and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", warm, "build", model], check=True)
    (model / "calibration/3.png").write_bytes(picture(99))
    assert "calibration.images" in run("build", model, require_cached="true", status=2).last_line


@pytest.mark.parametrize("has_images", [True, False])
def test_an_entry_that_left_the_rows_images_out_is_built_again(has_images, run, model, calibrations):
    shutil.rmtree(model / "calibration")
    questions = [asking(data_address(picture(n)) if has_images else "https://images.invalid") for n in range(4)]
    (model / "calibration.json").write_text(json.dumps([{"messages": [each]} for each in questions]))
    folder = run("build", model, eval_size=0).checkpoint
    # A stand-in for 0.2.0's entry, which has the same key.
    report, entry = (json.loads((folder / name).read_text()) for name in ("report.json", "entry.json"))
    del report["calibration"]["images"]
    (path := folder / "report.json").write_text(json.dumps(report))
    entry["files"]["report.json"] = {"sha256": hash_file(path), "size": path.stat().st_size}
    (folder / "entry.json").write_text(json.dumps(entry | {"release": "0.2.0"}))
    assert ("left out the images in your data" in run("build", model, eval_size=0).log) == has_images
    assert len(calibrations) == 1 + has_images


def test_pack_takes_the_images_along(run, model, tmp_path):
    (model / "calibration/unused.png").write_bytes(picture(99))
    run("pack", model, "--output", tmp_path / "packed")
    assert contents(tmp_path / "packed/calibration") == contents(model / "calibration", but=["unused.png"])


def test_evaluate_has_the_original_answer_bare_questions_about_images(run, model):
    rows = [{"image": f"calibration/{number}.png", "question": "What is this?"} for number in range(3)]
    (model / "bare.json").write_text(json.dumps(rows))
    outcome = run("evaluate", model, "--original", model, eval_dataset="bare.json", max_output_len=4)
    quality = outcome.json["quality"]
    assert quality["images"]["requests"] == quality["generated"]["replies"] == 3 and quality["images"]["kl"] < 1e-4


@pytest.fixture(scope="module")
def endpoint(original):
    yield (endpoint := Endpoint(original, ServingOptions(dtype="fp32", max_seq_len=128)))
    endpoint.close()


def ask(endpoint, message, **fields):
    request = {"messages": [message], "max_tokens": 1, "temperature": 0, "logprobs": True} | fields
    return json.loads("".join(endpoint.submit(json.dumps(request).encode())))


def test_the_endpoint_answers_a_request_with_an_image_as_transformers_does(endpoint, original):
    reply, inputs = ask(endpoint, asking(data_address(picture(5)))), inputs_for(original, 5)
    expected = whole(original)(**inputs).logits[0, -1].log_softmax(-1).max().item()
    assert reply["usage"]["prompt_tokens"] == inputs["input_ids"].shape[1]
    assert reply["choices"][0]["logprobs"]["content"][0]["logprob"] == pytest.approx(expected, abs=5e-4)


def test_the_endpoint_refuses_what_is_not_an_image_in_the_request(endpoint, tmp_path):
    (file := tmp_path / "one.png").write_bytes(picture())
    good = asking(data_address(picture()))
    for message, fields, problem in [
        *((asking(each), {}, "must be a data address") for each in (str(file), file.as_uri(), "https://a.invalid/b")),
        (asking(data_address(picture()[:200])), {}, "an image is broken"),
        (asking(data_address(picture()), "<image>"), {}, "rejected by the model's processor"),
        (good | {"content": good["content"][:1] * 17}, {}, "more than 16 images"),
        (good, {"truncate": 9}, "neither truncation"),
        (good, {"max_tokens": 100}, "exceed the limit of 128"),
    ]:
        with pytest.raises(RequestError, match=problem):
            ask(endpoint, message, **fields)
