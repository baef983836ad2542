"""The benchmark on images: SmolVLM in INT4, calibrated on drawn invoices or on text alone, against llm-compressor.

Each contender has a process of its own, and one scorer judges them all on the answers about other invoices. The peer is
timed on its quantization call alone, with its inputs already processed. We are timed on the whole build.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from bench_contender import peak_memory_bytes
from PIL import Image, ImageDraw, ImageFont

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
GROUP_SIZE = 64  # its width of 576 is no multiple of 128
SEED = 1234
SELLERS = ("Alder", "Birch", "Cedar", "Elm", "Hazel", "Larch", "Maple", "Oak", "Rowan", "Willow")
TRADES = ("Supplies", "Hardware", "Foods", "Printing", "Textiles", "Logistics")
GOODS = ("paper", "cables", "paint", "lamps", "chairs", "coffee", "tiles", "gloves", "boxes", "pencils", "ladders")
MONTHS = ("January", "March", "April", "June", "August", "October", "November")


def draw_invoice(chance: random.Random, path: Path) -> dict[str, str]:
    """Saves one, and returns a question about it with its answer."""
    seller, number = f"{chance.choice(SELLERS)} {chance.choice(TRADES)}", chance.randrange(1000, 10000)
    date = f"{chance.randint(1, 28)} {chance.choice(MONTHS)} {chance.randint(2019, 2025)}"
    prices = {name: chance.randint(5, 400) for name in chance.sample(GOODS, chance.randint(2, 4))}
    total, dearest = sum(prices.values()), max(prices, key=prices.__getitem__)
    lines = [seller, f"Invoice {number}", date, "", *(f"{name}   ${price}" for name, price in prices.items())]
    image = Image.new("RGB", (512, 512), tuple(chance.randint(215, 255) for _ in range(3)))
    corner, font = (chance.randint(20, 120), chance.randint(15, 60)), ImageFont.load_default(chance.randint(26, 34))
    ImageDraw.Draw(image).multiline_text(corner, "\n".join([*lines, "", f"Total   ${total}"]), "black", font, spacing=8)
    image.save(path)
    bought = ", ".join(f"{name} for ${price}" for name, price in prices.items())
    exchanges = {
        "Describe this document.": f"It is invoice {number} from {seller}, dated {date}, with a total of ${total}.",
        "What was bought, and at what price?": f"The invoice lists {bought}. The total is ${total}.",
        "Who sent this invoice, and when?": f"It was sent by {seller} on {date}, under the number {number}.",
        "Which item costs the most?": f"The most expensive item is {dearest}, at ${prices[dearest]} out of ${total}.",
        "Extract the fields as JSON.": json.dumps({"seller": seller, "number": number, "date": date, "total": total}),
    }
    question = chance.choice(list(exchanges))
    return {"question": question, "answer": exchanges[question]}


def prepare(scratch: Path, calibration: int, evaluation: int) -> None:
    """Writes the model, with one tile to an image, and the folders of data."""
    from djl_neo.calibration.source import builtin_data
    from djl_neo.model.source import ModelSource

    shutil.copytree(ModelSource(MODEL).folder(), scratch / "model")
    settings = json.loads((path := scratch / "model/preprocessor_config.json").read_text())
    path.write_text(json.dumps(settings | {"do_image_splitting": False, "size": settings["max_image_size"]}))
    chance, rows = random.Random(SEED), {}
    for name, count in {"images": calibration, "evaluation": evaluation}.items():
        (folder := scratch / name).mkdir()
        rows[name] = [draw_invoice(chance, folder / f"{n}.png") | {"image": f"{n}.png"} for n in range(count)]
        (folder / "rows.json").write_text(json.dumps(rows[name]))
    # The best that text alone can do: the same questions and answers, and the built-in text.
    (scratch / "text").mkdir()
    (scratch / "text/rows.json").write_text(json.dumps([row | {"image": None} for row in rows["images"]]))
    for file in builtin_data().files:
        shutil.copy(file, scratch / "text")


def samples_of(scratch: Path, name: str, count: int) -> list[Any]:
    """As a build makes them."""
    from djl_neo.calibration.sequences import make_sequences
    from djl_neo.calibration.source import find_data
    from djl_neo.model.source import ModelSource

    source, data = ModelSource(str(scratch / "model")), find_data(name, scratch, None, images=True)
    return make_sequences(data, source.tokenizer(), count, 512, SEED, 0, processor=source.processor).with_images


def timed(action: Callable[[], object]) -> dict[str, Any]:
    started = time.process_time()
    action()
    return {"cpu_seconds": time.process_time() - started, "peak_memory_bytes": peak_memory_bytes()}


def ours(data: str, scratch: Path) -> dict[str, Any]:
    # Imports are left out of everyone's time.
    import djl_neo.pipeline.quantize  # noqa: F401
    from djl_neo import pipeline
    from djl_neo.settings.sources import load_settings

    for name in ("AutoProcessor", *transformers.AutoConfig.from_pretrained(scratch / "model").architectures):
        getattr(transformers, name)
    options = {"quantize": "awq", "awq_block_size": str(GROUP_SIZE), "runtime": "embedded", "eval_size": "0"}
    options |= {"calib_dataset": str(scratch / data), "build_cache_dir": str(scratch / "cache")}
    builds = []
    result = timed(lambda: builds.append(pipeline.build(load_settings(str(scratch / "model"), options))))
    return result | {"checkpoint": str(builds[0].checkpoint)}


def llm_compressor(scratch: Path) -> dict[str, Any]:
    """Its best fast recipe on text, as in bench.py, in the type that we compute in."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    scheme = preset_name_to_scheme("W4A16", ["Linear"])
    scheme.weights.group_size, scheme.weights.observer = GROUP_SIZE, "imatrix_mse"
    recipe = GPTQModifier(
        config_groups={"group_0": scheme}, ignore=["lm_head", "re:.*vision_model.*", "re:.*connector.*"]
    )
    dtype = getattr(torch, (scratch / "dtype").read_text())
    model = transformers.AutoModelForImageTextToText.from_pretrained(scratch / "model", dtype=dtype)
    files: Any = sorted(scratch.glob("inputs/*"))
    loader = torch.utils.data.DataLoader(files, collate_fn=lambda batch: torch.load(batch[0]))
    result = timed(
        lambda: oneshot(model=model, recipe=recipe, dataset=loader, sequential_targets=["LlamaDecoderLayer"])
    )
    model.save_pretrained(scratch / "peer", save_compressed=True)
    return result | {"checkpoint": str(scratch / "peer")}


CONTENDERS: dict[str, Callable[[Path], dict[str, Any]]] = {
    "djl_neo, on images": partial(ours, "images"),
    "djl_neo, on text alone": partial(ours, "text"),
    "llm-compressor GPTQ imatrix_mse, on images": llm_compressor,
}


def compare(arguments: argparse.Namespace, scratch: Path) -> None:
    from bench import EQUAL_TERMS

    from djl_neo.evaluate.scores import Scorer
    from djl_neo.host.compute import choose_device
    from djl_neo.model.lazy import LazyModel
    from djl_neo.model.sample import fitted
    from djl_neo.report.figures import kl, table, top1

    if not (scratch / "model").exists():
        prepare(scratch, arguments.pictures, arguments.evaluation_pictures)
        (scratch / "dtype").write_text(str(choose_device().dtype).removeprefix("torch."))
        (scratch / "inputs").mkdir()
        for number, sample in enumerate(samples_of(scratch, "images", arguments.pictures)):
            inputs = fitted(sample.images.process(), sample.ids)
            torch.save(inputs | {"attention_mask": torch.ones_like(sample.ids)[None]}, scratch / f"inputs/{number}.pt")
    results = {}
    for number, (name, contender) in enumerate(CONTENDERS.items()):
        if not (path := scratch / f"result-{number}.json").exists():
            python = arguments.llm_compressor if contender is llm_compressor else sys.executable
            command = [python, __file__, "--keep", str(scratch), "--contender", str(number)]
            subprocess.run(command, env=os.environ | EQUAL_TERMS, stdout=sys.stderr, check=True)
        results[name] = json.loads(path.read_text())

    scorer = Scorer(LazyModel(scratch / "model"), [Path(each["checkpoint"]) for each in results.values()], False)
    scores = scorer.score(samples_of(scratch, "evaluation", arguments.evaluation_pictures))
    rows = [["calibrated by", "CPU seconds", "peak GB", "KL on the answers", "top-1 agreement"]]
    for (name, result), each in zip(results.items(), scores, strict=True):
        costs = f"{result['cpu_seconds']:.0f}", f"{result['peak_memory_bytes'] / 1e9:.2f}"
        figures = each.quality()["images"]
        rows.append([name, *costs, kl(figures), top1(figures)])
    print(table(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=int, default=48, help="to calibrate on; at most 128")
    parser.add_argument("--evaluation-pictures", type=int, default=32)
    parser.add_argument("--llm-compressor", default=".envs/llm-compressor/bin/python", help="its interpreter")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the pictures and each result for later runs")
    parser.add_argument("--contender", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contender is not None:
        result = list(CONTENDERS.values())[arguments.contender](arguments.keep)
        (arguments.keep / f"result-{arguments.contender}.json").write_text(json.dumps(result))
        return
    with tempfile.TemporaryDirectory() as temporary:
        (scratch := Path(arguments.keep or temporary).absolute()).mkdir(parents=True, exist_ok=True)
        compare(arguments, scratch)


if __name__ == "__main__":
    main()
