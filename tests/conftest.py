import json
import os
import random
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from tests.tiny_models import make_model

# DJL Serving, boto3, vLLM and the Hub client call out unless told not to.
os.environ.update(
    DJL_OFFLINE="true",
    OPT_OUT_TRACKING="true",
    AWS_EC2_METADATA_DISABLED="true",
    VLLM_NO_USAGE_STATS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_configure(config):
    if config.getoption("numprocesses", None):  # the workers fill the cores already
        os.environ.update(OMP_NUM_THREADS="1", DJL_NEO_THREADS="1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def _tiny_model_original(tmp_path_factory):
    folder = make_model(tmp_path_factory.mktemp("tiny") / "model")
    chance = random.Random(0)
    words = ["river", "engine", "quiet", "seven", "market", "under", "glass", "winter", "signal", "the", "of", "runs"]
    rows = [{"text": " ".join(chance.choices(words, k=20))} for _ in range(60)]
    (folder / "calibration.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.fixture
def tiny_model(_tiny_model_original, tmp_path):
    """A random Llama with a packed calibration.jsonl of about 7,000 tokens, free to change."""
    return Path(shutil.copytree(_tiny_model_original, tmp_path / "model"))


@pytest.fixture(scope="session")
def smollm():
    """The folder of a real 135M chat model. Read it only."""
    from djl_neo.model.source import ModelSource

    return ModelSource("HuggingFaceTB/SmolLM2-135M-Instruct").folder()
