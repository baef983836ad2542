"""The stand-in graph is our judge of rank files, so it is first proved on files that NVIDIA's own exporter wrote."""

import copy
import json

import pytest
import torch

from djl_neo.model.config import read_config
from djl_neo.runtimes.trtllm.config import family_fields
from djl_neo.runtimes.trtllm.ranks import write_rank_files
from tests.runtimes.trtllm.rank_files import distance, read_ranks, swap_fc_and_gate, swap_nibbles
from tests.standins.trtllm_graph import Graph
from tests.tiny_models import make_model, random_sequences

pytestmark = pytest.mark.modelopt

RECIPES = {
    "none": None,
    "fp8": "FP8_DEFAULT_CFG",
    "fp8_per_token": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
    "int8": "INT8_SMOOTHQUANT_CFG",
    "w4a16": "INT4_AWQ_CFG",
    "w4a8": "W4A8_AWQ_BETA_CFG",
}
IDS = random_sequences(1, 48, seed=7)[0]


class Export:
    """ModelOpt's rank files of a tiny model, with the logits that ModelOpt computes before and after quantizing."""

    @torch.no_grad()
    def __init__(self, folder, family, recipe, tp=1, pp=1, spared=None):
        import modelopt.torch.quantization as mtq
        from transformers import AutoModelForCausalLM

        self.source, self.ranks = make_model(folder / "model", family, "float16"), folder / "nvidia"
        model = AutoModelForCausalLM.from_pretrained(self.source, dtype=torch.float32, attn_implementation="eager")
        self.original = model(IDS[None]).logits[0]
        if RECIPES[recipe]:
            settings = copy.deepcopy(getattr(mtq, RECIPES[recipe]))
            settings["quant_cfg"] += [{"quantizer_name": spared, "enable": False}] if spared else []
            mtq.quantize(model, settings, lambda model: model(random_sequences(4)))
        self.loss = distance(model(IDS[None]).logits[0], self.original)
        weights_only = copy.deepcopy(model)
        mtq.disable_quantizer(weights_only, "*input_quantizer")
        self.weights_only = weights_only(IDS[None]).logits[0]
        self._write(model.half(), family, tp, pp)

    def _write(self, model, family, tp, pp):
        from modelopt.torch.export.trtllm import model_config_export as exporter

        write_config = exporter.convert_to_tensorrt_llm_config

        def write_config_as_llama(model_config, *arguments, **keywords):
            # Without TensorRT-LLM installed, the writer knows few families. The tensors are made before it runs.
            model_config.layers[0].decoder_type = "llama"
            return write_config(model_config, *arguments, **keywords)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(exporter, "convert_to_tensorrt_llm_config", write_config_as_llama)
            kind = {"qwen2": "qwen", "qwen3": "qwen", "mistral": "llama"}.get(family, family)
            exporter.export_tensorrt_llm_checkpoint(model, kind, torch.float16, self.ranks, tp, pp)
        # That generic config lacks each family's own fields. Ours fill the gaps, and replace none of its values.
        config = json.loads((self.ranks / "config.json").read_text())
        known = {name: value for name, value in config.items() if value is not None}
        if family == "phi3":
            known["intermediate_size"] //= 2  # it counts the rows of the fused `fc`
        (self.ranks / "config.json").write_text(json.dumps(family_fields(read_config(self.source)) | known))

    def is_reproduced(self):
        """Whether the graph loses no more than ModelOpt's simulation, which rounds q, k and v unfused."""
        graph = Graph(self.ranks, round_activations=True)
        return distance(graph.logits(IDS), self.original) < 1.2 * self.loss + 0.002 and not graph.unread()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 1), (1, 2)])
def test_graph_reproduces_llama_and_notices_swaps(tmp_path, recipe, tp, pp):
    export = Export(tmp_path, "llama", recipe, tp, pp)
    assert export.is_reproduced()
    swap_fc_and_gate(export.ranks)
    assert not export.is_reproduced()
    if recipe.startswith("w4"):
        swap_fc_and_gate(export.ranks)
        swap_nibbles(export.ranks)
        assert not export.is_reproduced()


@pytest.mark.parametrize("recipe", ["none", "fp8", "w4a16"])
@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3", "phi3", "gemma", "gemma2"])
def test_graph_reproduces_each_family(tmp_path, family, recipe):
    assert Export(tmp_path, family, recipe, tp=1 if family == "phi3" else 2).is_reproduced()


@pytest.mark.parametrize(("recipe", "spared"), [("fp8_per_token", None), ("int8", None), ("w4a16", "*.[qkv]_proj.*")])
def test_graph_computes_modelopts_own_logits_where_exporting_rounds_nothing_again(tmp_path, recipe, spared):
    export = Export(tmp_path, "llama", recipe, tp=2, spared=spared)
    assert distance(Graph(export.ranks).logits(IDS), export.weights_only) < export.loss / 10


@pytest.mark.parametrize(
    ("family", "tp", "pp"),
    [
        ("llama", 4, 1),
        ("llama", 2, 2),
        ("phi3", 1, 1),
        *((name, 2, 1) for name in ("qwen2", "qwen3", "gemma", "gemma2")),
    ],
)
def test_our_unquantized_rank_files_equal_modelopts_bit_for_bit(tmp_path, family, tp, pp):
    export = Export(tmp_path, family, "none", tp, pp)
    write_rank_files(export.source, tmp_path / "ours", "float16", tp, pp)
    torch.testing.assert_close(read_ranks(tmp_path / "ours"), read_ranks(export.ranks), rtol=0, atol=0)
