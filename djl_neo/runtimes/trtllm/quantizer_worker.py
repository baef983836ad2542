"""Runs NVIDIA's quantizer in a child process, with the calls of `tensorrt_llm.LLM` up to the rank files."""

import json
import sys
from pathlib import Path
from typing import Any


def convert(request: dict[str, Any]) -> None:
    from tensorrt_llm.mapping import Mapping
    from tensorrt_llm.models.automodel import AutoModelForCausalLM
    from tensorrt_llm.models.modeling_utils import QuantConfig
    from tensorrt_llm.quantization import QuantAlgo

    fields = request["quantization"]
    fields |= {name: QuantAlgo(fields[name]) for name in ("quant_algo", "kv_cache_quant_algo") if fields[name]}
    model, output, tp_size, pp_size = (request[name] for name in ("model", "output", "tp_size", "pp_size"))

    def keywords(rank: int) -> dict[str, Any]:
        mapping = Mapping(world_size=tp_size * pp_size, rank=rank, tp_size=tp_size, pp_size=pp_size)
        # The plan insists on the user's consent, because ModelOpt runs a model's code whatever is passed here.
        quantization = QuantConfig(**fields)
        return {"dtype": request["dtype"], "mapping": mapping, "quant_config": quantization, "trust_remote_code": True}

    family = AutoModelForCausalLM.get_trtllm_model_class(model, trust_remote_code=True)
    if request["calibration"]:
        family.quantize(model, output, **keywords(0), **request["calibration"])
        return
    for rank in range(tp_size * pp_size):
        converted = family.from_hugging_face(model, **keywords(rank), load_model_on_cpu=True)
        converted.save_checkpoint(output, save_config=rank == 0)
        del converted  # before the next rank's weights are loaded


if __name__ == "__main__":
    convert(json.loads(Path(sys.argv[1]).read_bytes()))
