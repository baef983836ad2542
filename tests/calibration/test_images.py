"""Images in rows: the forms that are read, those that are never followed, and the samples that they become."""

import base64
import io
import json
import shutil
import struct
import zlib
from functools import partial

import PIL.Image
import pytest
from transformers import AutoProcessor, AutoTokenizer

from djl_neo.calibration.sequences import make_sequences
from djl_neo.calibration.source import find_data
from djl_neo.errors import InputError
from djl_neo.model.image import Image
from djl_neo.model.processor import Processor
from tests.vision_models import asking, data_address, picture, save_vision_model, write_pictures

ONE, TWO = picture(1), picture(2, format="JPEG")
ENCODED = base64.b64encode(ONE).decode()
WHY = {"type": "text", "text": "Why?"}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def user(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def captured(request):
    reply = {"choices": [{"message": {"role": "assistant", "content": "So."}}]}
    sides = {"endpointInput": request, "endpointOutput": reply}
    return {"captureData": {side: {"data": json.dumps(body), "encoding": "JSON"} for side, body in sides.items()}}


def parts(row):
    """Of its first message, with each image as its bytes."""
    return [part.read() if isinstance(part, Image) else part for part in row.messages[0]["parts"]]


@pytest.fixture
def read(read, save):
    save("one.png", ONE)
    save("more/two.jpg", TWO)
    return partial(read, images=True)


FORMS = {
    "openai": ({"messages": [asking(data_address(ONE), "Why?")]}, [ONE, "Why?"]),
    "openai with a path": ({"messages": [asking("./more/two.jpg", "Why?")]}, [TWO, "Why?"]),
    "responses": (user(WHY, {"type": "input_image", "image_url": data_address(ONE)}), ["Why?", ONE]),
    "anthropic": (user({"type": "image", "source": {"type": "base64", "data": ENCODED}}, WHY), [ONE, "Why?"]),
    "bedrock": (user({"image": {"format": "png", "source": {"bytes": ENCODED}}}, {"text": "Why?"}), [ONE, "Why?"]),
    "gemini": (
        {"contents": [{"parts": [{"inlineData": {"mimeType": "image/png", "data": ENCODED}}, {"text": "Why?"}]}]},
        [ONE, "Why?"],
    ),
    "transformers": (user({"type": "image", "image": "one.png"}, WHY), [ONE, "Why?"]),
    "trl": (
        user({"type": "image"}, WHY, {"type": "image"}) | {"images": ["one.png", "more\\two.jpg"]},
        [ONE, "Why?", TWO],
    ),
    "llava": ({"image": "one.png", "conversations": [{"from": "human", "value": "Why?\n<image>"}]}, ["Why?", ONE]),
    "question": ({"Image Path": "one.png", "question": "Why?", "answer": "So."}, [ONE, "Why?"]),
    "imagefolder": ({"file_name": "one.png", "text": "Why?"}, [ONE, "Why?"]),
    "base64 in a column": ({"image": ENCODED, "prompt": "Why?"}, [ONE, "Why?"]),
    "image alone": ({"image": "one.png"}, [ONE]),
    "capture": (captured({"messages": [asking(data_address(ONE), "Why?")]}), [ONE, "Why?"]),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_image_is_read_in_its_place(form, read, warnings):
    record, expected = FORMS[form]
    (row,) = read("rows.jsonl", lines(record))
    assert parts(row) == expected and not warnings


@pytest.mark.parametrize("table", ["image,answer\none.png,So.\n", "image,question,answer\none.png,,So.\n"])
def test_an_answer_without_a_question_is_the_reply_to_the_image(table, read, warnings):
    (row,) = read("rows.csv", table)
    assert parts(row) == [ONE] and row.messages[1:] == [{"role": "assistant", "content": "So."}] and not warnings


def test_a_table_may_list_images_in_a_cell(read, warnings):
    (row,) = read("rows.csv", "images;question;answer\n['one.png', 'more/two.jpg'];Why?;So.\n")
    assert parts(row) == [ONE, TWO, "Why?"] and row.messages[1]["content"] == "So." and not warnings


@pytest.mark.parametrize("saved", ["rows.parquet", "on-disk"])
def test_the_image_columns_of_datasets_are_read_whatever_their_name(saved, read, warnings, tmp_path):
    import datasets

    cells = {"scan": [{"bytes": ONE, "path": "elsewhere.png"}], "audio": [{"bytes": b"fLaC"}], "question": ["Why?"]}
    rows = datasets.Dataset.from_dict(cells).cast_column("scan", datasets.Image())
    (rows.to_parquet if "." in saved else rows.save_to_disk)(str(tmp_path / saved))
    assert list(map(parts, read(saved))) == [[ONE, "Why?"]]
    assert len(warnings) == 1 and "the column audio is left out" in warnings[0]


def test_no_address_is_fetched_and_no_file_outside_the_folder_is_read(read, save, warnings, tmp_path):
    outside = ["../one.png", str(tmp_path / "one.png"), f"file://{tmp_path}/one.png", "a/../../one.png", "link.png"]
    addresses = ["https://images.invalid/one.png", "s3://bucket/one.png"]
    save("set/own.png", TWO)
    (tmp_path / "set/link.png").symlink_to(tmp_path / "one.png")
    rows = [{"messages": [asking(each, "Why?")]} for each in outside + addresses]
    found = read("set/rows.jsonl", lines(*rows, captured({"messages": [asking("own.png", "Why?")]})))
    assert [row.messages[0] for row in found] == [{"role": "user", "content": "Why?"}] * 8
    (warning,) = warnings
    assert "an absolute path (5)" in warning and "never fetched (2)" in warning and "an S3 prefix (1)" in warning


def test_a_column_that_only_has_the_name_is_no_image(read, warnings):
    assert read("rows.jsonl", lines({"image": "ubuntu:22.04", "file_name": "a.py", "text": "Why?"})) == ["Why?"]
    assert "the column image (1)" in warnings[0]


def test_sound_and_video_are_named_as_left_out(read, warnings):
    sound, film = {"type": "input_audio", "input_audio": {"data": "UklG"}}, {"type": "video_url", "video_url": "a.mp4"}
    assert not read("rows.jsonl", lines(user(sound, film, WHY)))[0].images
    assert "input_audio (1)" in warnings[0] and "video_url (1)" in warnings[0]


def claiming(side):
    """A small PNG whose header says that it is that wide and high."""
    header = b"IHDR" + struct.pack(">II", side, side) + ONE[24:29]
    return ONE[:12] + header + struct.pack(">I", zlib.crc32(header)) + ONE[33:]


@pytest.mark.parametrize(
    ("address", "problem"),
    [
        (data_address(b"SECRET"), "is broken"),
        (data_address(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n"), "is broken"),
        ("data:image/png;base64,S", "not valid base64"),
        (data_address(claiming(9000)), "more than 64,000,000 pixels"),
        (data_address(claiming(900_000)), "more than 64,000,000 pixels"),
        ("SECRET.png", "no file beside the data"),
        ("large.png", "has 32,000,001 bytes"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_image_is_refused_by_its_row(address, problem, save, refusal):
    with save("large.png", ONE).open("r+b") as file:
        file.truncate(32_000_001)
    message = refusal("rows.jsonl", lines({"text": "Fine."}, {"messages": [asking(address)]}))
    assert "rows.jsonl, line 2: its image" in message and problem in message


def test_an_image_is_decoded_upright_and_on_white():
    clear, exif = PIL.Image.new("LA", (4, 2)), PIL.Image.Exif()
    exif[0x0112] = 6  # the camera was turned
    clear.save(file := io.BytesIO(), "PNG", exif=exif)
    decoded = Image.of_bytes(file.getvalue()).decode()
    assert (decoded.size, decoded.getcolors()) == ((2, 4), [(8, (255, 255, 255))])


def test_the_key_follows_the_images_that_rows_name_and_no_others(save, tmp_path):
    def key(name, images=True):
        return find_data(name, tmp_path, None, images=images).key()

    before = key(write_pictures(tmp_path / "set", 2).name), key("set", images=False)
    save("set/unused.png", TWO)
    assert key(shutil.copytree(tmp_path / "set", tmp_path / "copy").name) == before[0]
    save("set/1.png", TWO)
    assert key("set") != before[0] and key("set", images=False) == before[1]
    save("text.jsonl", lines({"text": "Why?"}))
    assert key("text.jsonl") == key("text.jsonl", images=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture
def split(folder, save, tmp_path):
    def split(*records, size=4, eval_size=1, **more):
        data = find_data(save("rows.jsonl", lines(*records)).name, tmp_path, None, images=True)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        return make_sequences(data, tokenizer, size, 64, 0, eval_size, processor=partial(Processor, folder), **more)

    return split


def answered(number, answer="So."):
    return {"messages": [asking(data_address(picture(number))), {"role": "assistant", "content": answer}]}


def test_a_chat_is_the_processors_own_tokens_and_each_reply_is_found(split, folder):
    record = {"messages": answered(1, "Yes.")["messages"] + answered(2, "Yes.")["messages"]}
    (sample,) = split(record, eval_size=0).with_images
    processor = AutoProcessor.from_pretrained(folder)
    chat = "<s>" + "[user] <image>What is this?</s>[assistant] Yes.</s>" * 2
    images = [PIL.Image.open(io.BytesIO(picture(number))) for number in (1, 2)]
    expected = processor(text=[chat], images=[images], add_special_tokens=False, return_tensors="pt")
    assert sample.ids.tolist() == expected.input_ids[0].tolist()
    assert sample.images.process()["pixel_values"].equal(expected.pixel_values)
    assert processor.decode(sample.ids[sample.answer]) == "Yes.</s>" * 2 and len(sample.replies) == 2
    assert processor.decode(sample.ids[~sample.in_image]) == chat.replace("<image>", "")


def test_requests_with_images_share_the_sequences_with_text_and_are_held_out(split):
    texts = [{"text": picture(number)[60:90].hex()} for number in range(30)]
    found = split(*map(answered, range(30)), *texts, size=16)
    held = [sample for sample in found.held_out.samples if sample.images]
    assert len(found.with_images) == found.report["images"] > 3 and len(found.calibration) > 3
    assert len(found.samples) == 16 and not found.warnings and len(found.held_out.samples) > len(held) >= 8

    def pixels(samples):
        return {float(sample.images.process()["pixel_values"].sum()) for sample in samples}

    assert not pixels(held) & pixels(found.with_images)


def test_requests_whose_images_pass_the_served_context_stay_whole(split):
    found = split(*map(answered, range(6)), size=2, context=12)
    assert {len(sample) for sample in found.held_out.samples} == {len(found.with_images[0])}
    assert "pass the served context of 12 tokens" in found.warnings[0]


@pytest.mark.parametrize("bad", [asking(data_address(ONE[:200])), asking(data_address(ONE), "SECRET <image>")])
def test_what_only_the_processor_finds_is_refused_by_row_unless_it_was_captured(bad, split):
    with pytest.raises(InputError, match=r"rows\.jsonl, line 2: its image is (broken|rejected)") as caught:
        split(answered(1), {"messages": [bad]}, eval_size=0)
    assert "SECRET" not in str(caught.value)
    found = split(answered(1), captured({"messages": [bad]}), eval_size=0)
    assert len(found.with_images) == 1 and "skipped 1 captured requests" in found.warnings[0]
