"""A stand-in for the part of `tensorrt_llm` that quantizes, with the traps of the real one. It computes nothing.

`install(folder)` makes it importable from there. What it was given ends up under `seen` in the config that it writes.
STANDIN_QUANTIZER=silent makes it write nothing and exit with 0, and `plain` makes it ignore the algorithm.
"""

import json
import os
import sys
from dataclasses import asdict, dataclass
from enum import Enum
from pathlib import Path

MODULES = ("mapping", "models", "models.automodel", "models.modeling_utils", "quantization")
ALGORITHMS = """FP8 INT8 FP8_PER_CHANNEL_PER_TOKEN W4A16_AWQ W4A8_AWQ W8A8_SQ_PER_CHANNEL W8A8_SQ_PER_TENSOR_PLUGIN
    W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN W8A8_SQ_PER_TENSOR_PER_TOKEN_PLUGIN"""
QuantAlgo = Enum("QuantAlgo", {name: name for name in ALGORITHMS.split()}, type=str)


def install(folder):
    (Path(folder) / "tensorrt_llm.py").write_text(Path(__file__).read_text())


@dataclass
class Mapping:
    world_size: int
    rank: int
    tp_size: int
    pp_size: int


@dataclass
class QuantConfig:
    quant_algo: QuantAlgo | None = None
    kv_cache_quant_algo: QuantAlgo | None = None
    group_size: int = 128
    smoothquant_val: float = 0.5
    has_zero_point: bool = False
    pre_quant_scale: bool = False


@dataclass
class Family:
    config: dict

    @classmethod
    def from_hugging_face(cls, model, dtype, mapping, quant_config, trust_remote_code, load_model_on_cpu):
        assert not any(word in model for word in ("mpt", "vila", "llava")), "takes the model for another family"
        source = json.loads((Path(model) / "config.json").read_text())
        quantization = asdict(QuantConfig() if os.environ.get("STANDIN_QUANTIZER") == "plain" else quant_config)
        return cls(source | {"dtype": dtype, "mapping": asdict(mapping), "quantization": quantization})

    @classmethod
    def quantize(cls, model, output, dtype, mapping, quant_config, trust_remote_code, calib_dataset, **sizes):
        assert not any(word in calib_dataset for word in ("cnn_dailymail", "scienceqa", "lambada")), "loads another set"
        [file] = Path(calib_dataset).iterdir()
        assert file.name == "train.jsonl"
        rows = [json.loads(line)["text"] for line in file.read_text().splitlines()]
        assert len(rows) >= (512 if quant_config.quant_algo.endswith("PLUGIN") else sizes["calib_batches"])
        converted = cls.from_hugging_face(model, dtype, mapping, quant_config, trust_remote_code, False)
        converted.config["seen"] = sizes | {"rows": rows}
        for rank in range(mapping.world_size):
            converted.config["mapping"]["rank"] = rank
            converted.save_checkpoint(output)

    def save_checkpoint(self, output, save_config=True):
        if os.environ.get("STANDIN_QUANTIZER") == "silent":
            return
        (Path(output) / f"rank{self.config['mapping']['rank']}.safetensors").write_bytes(b"weights")
        if save_config:
            (Path(output) / "config.json").write_text(json.dumps(self.config))


class AutoModelForCausalLM:
    @staticmethod
    def get_trtllm_model_class(model, trust_remote_code=False):
        [architecture] = json.loads((Path(model) / "config.json").read_text())["architectures"]
        if architecture == "UnheardOfForCausalLM":
            raise NotImplementedError(f"{architecture} is not supported")
        return Family


if __name__ == "tensorrt_llm":
    sys.modules.update({f"tensorrt_llm.{name}": sys.modules[__name__] for name in MODULES})
