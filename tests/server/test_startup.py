"""What a start decides before any weights are read."""

import asyncio
import json

import pytest

from djl_neo.errors import InputError
from djl_neo.pipeline.marker import Marker
from djl_neo.runtimes.registry import BACKENDS
from djl_neo.server import startup
from djl_neo.server.builder import Built
from djl_neo.settings.sources import settings_from_server
from tests.server.folders import configure


@pytest.mark.parametrize(
    ("properties", "runtime", "async_mode", "remedy"),
    [
        ({"rolling_batch": "vllm"}, "vllm", False, "option.rolling_batch=disable, option.async_mode=true$"),
        ({"rolling_batch": "auto"}, "embedded", True, "option.rolling_batch=disable"),
        ({}, "trtllm", False, "option.async_mode=true"),
        ({"batch_size": "4"}, "embedded", True, "option.max_rolling_batch_size"),
    ],
)
def test_a_protocol_that_cannot_work_is_refused_with_the_lines_to_add(properties, runtime, async_mode, remedy):
    with pytest.raises(InputError, match=remedy):
        startup.check_mode(properties, BACKENDS[runtime], async_mode)


def test_every_rank_may_not_take_requests(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    with pytest.raises(InputError, match="use_passive_workers"):
        startup.check_mode({"use_passive_workers": "false"}, BACKENDS["trtllm"], True)


def test_an_engine_from_the_servers_own_build_stops_the_start(tiny_model, tmp_path):
    engine = tmp_path / "engine"
    engine.mkdir()
    (engine / "config.json").write_text(json.dumps({"build_config": {}, "pretrained_config": {}}))
    received = {
        "model_dir": str(configure(tiny_model, quantize="fp8")),
        "model_id": str(engine),
        "rolling_batch": "trtllm",
    }
    with pytest.raises(InputError, match=r"its own TensorRT-LLM build.*option\.backend=pytorch"):
        asyncio.run(startup.start(received, async_mode=True))


def rewritten(folder, deployment, marker, planned=None, **received):
    received = {"model_dir": str(folder), **received}
    return startup.stock_properties(received, settings_from_server(received), Built(deployment, planned), marker)


def test_the_stock_handler_gets_the_builds_lines_the_users_others_and_none_of_ours(tiny_model, tmp_path):
    written = {"quantize": "smoothquant", "dtype": "fp8", "calib_size": "4", "max_seq_len": "99", "seed": "5"}
    lines = {"option.dtype": "bf16", "option.max_seq_len": None, "option.max_model_len": "99"}
    marker = Marker("vllm", "smoothquant_fp8", True, [], properties=lines)
    added = {"tensor_parallel_degree": "4", "output_formatter": print}
    properties = rewritten(configure(tiny_model, **written), tmp_path, marker, **written, **added)
    assert properties.items() >= {"dtype": "bf16", "max_model_len": "99", "seed": "5", **added}.items()
    assert (properties["model_id"], properties["model_dir"]) == (str(tmp_path), str(tiny_model))
    assert not {"quantize", "calib_size", "max_seq_len"} & properties.keys()


@pytest.mark.parametrize(("planned", "counted", "expected"), [(2, "4", "2"), (None, "4", "4"), (None, "max", None)])
def test_max_becomes_the_plans_degree_or_the_servers(tiny_model, tmp_path, planned, counted, expected):
    marker = Marker("vllm", "fp8", False, [], properties={"option.tensor_parallel_degree": "max"})
    folder = configure(tiny_model, tensor_parallel_degree="max")
    assert (
        rewritten(folder, tmp_path, marker, planned, tensor_parallel_degree=counted).get("tensor_parallel_degree")
        == expected
    )


def test_an_edit_to_a_finished_deployment_beats_its_build(tiny_model):
    marker = Marker("vllm", "fp8", False, [], properties={"option.max_model_len": "99", "option.dtype": "bf16"})
    marker.write(configure(tiny_model, max_model_len=50))
    assert rewritten(tiny_model, tiny_model, marker).items() >= {"max_model_len": "50", "dtype": "bf16"}.items()
