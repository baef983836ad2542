from dataclasses import replace

import pytest
import torch
import transformers

from djl_neo.checkpoint import writer
from djl_neo.checkpoint.reader import Checkpoint
from djl_neo.checkpoint.schema import read_manifest
from djl_neo.errors import NeoError
from djl_neo.evaluate.probes import compute_probes
from djl_neo.host.compute import ComputeDevice
from djl_neo.model.runner import Batch
from djl_neo.quantize import rounding
from djl_neo.quantize.recipe import Budget
from tests.from_ids import replay, score
from tests.standins import unrounded
from tests.tiny_models import FAMILIES, RECIPES, edit_weights, make_model, random_sequences, thorough, without_bfloat16


def reference_log_probabilities(folder, ids):
    """By transformers' own loader and its plainest attention, in float32."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", torch_dtype=torch.float32
    )
    with torch.no_grad():
        return model(ids).logits.log_softmax(-1)


def weights_of(result):
    return (result["folder"] / "model.safetensors").read_bytes()


@pytest.fixture
def float32_products(monkeypatch):
    compute = ComputeDevice(torch.device("cpu"), torch.float32, fast_int8=False)
    monkeypatch.setattr("djl_neo.evaluate.scores.choose_device", lambda: compute)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_layer_at_a_time_is_the_whole_model(family, tmp_path, float32_products):
    extra = {"sliding_window": 24} if family in ("mistral", "gemma2", "phi3") else {}
    model, ids = make_model(tmp_path, family, **extra), random_sequences(2, 100)
    expected = reference_log_probabilities(model, ids).flatten(0, 1)
    torch.testing.assert_close(replay(model, ids), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_smoothing_alone_leaves_the_logits_unchanged(family, tmp_path, build, monkeypatch):
    unrounded.install(monkeypatch)
    model, ids = make_model(tmp_path / "model", family, "float32"), random_sequences(2, seed=5)
    recipe = replace(RECIPES["smoothquant_int8"], dtype="float32", rounding="nearest")
    expected = reference_log_probabilities(model, ids)
    for result in build(model, recipe, replace(recipe, smoothing=0.8), held_out=random_sequences(0)):
        unrounded.drop_quantization_config(result["folder"])
        smoothed, original = Checkpoint(result["folder"]), Checkpoint(model)
        for name in original.config.shape.layers[1].linears():
            assert not torch.allclose(smoothed.linear(name).weight, original.linear(name).weight), name
        torch.testing.assert_close(reference_log_probabilities(result["folder"], ids), expected, atol=2e-4, rtol=0)


@pytest.mark.oracle
def test_the_reported_quality_is_what_transformers_measures(tiny_model, build):
    ids = random_sequences(6, 128, seed=1)
    reference = reference_log_probabilities(tiny_model, ids)
    for name, result in zip(RECIPES, build(tiny_model, *RECIPES.values(), held_out=ids), strict=True):
        # Not with dequantize=True, under which transformers no longer quantizes activations.
        model = transformers.AutoModelForCausalLM.from_pretrained(result["folder"], dtype=torch.float32)
        with torch.no_grad():
            output = model(ids, labels=ids)
        predicted, quality = output.logits.log_softmax(-1), result["quality"]
        kl = float((reference.exp() * (reference - predicted)).sum(-1).mean())
        assert quality["kl"] == pytest.approx(kl, rel=0.15), name
        assert quality["top1"] == pytest.approx(
            float((predicted.argmax(-1) == reference.argmax(-1)).float().mean()), abs=0.05
        )
        assert quality["perplexity"] == pytest.approx(float(output.loss.exp()), rel=0.02)


def test_compensated_rounding_beats_nearest_on_text_it_has_not_seen(tiny_model, build):
    recipes = [RECIPES[name] for name in ("awq_w4a16", "fp8", "smoothquant_int8")]
    nearest = [replace(recipe, rounding="nearest") for recipe in recipes]
    results = build(
        tiny_model, *recipes, *nearest, sequences=random_sequences(64), held_out=random_sequences(8, seed=1)
    )
    losses = [result["quality"]["kl"] for result in results]
    assert all(compensated < plain for compensated, plain in zip(losses[:3], losses[3:], strict=True))


def test_a_shared_pass_gives_the_bytes_of_a_build_alone(tiny_model, build):
    _, together = build(tiny_model, RECIPES["awq_w4a16"], RECIPES["smoothquant_int8"])
    (alone,) = build(tiny_model, RECIPES["smoothquant_int8"], held_out=random_sequences(0))
    assert alone["quality"] is None
    assert weights_of(alone) == weights_of(together)


@pytest.mark.parametrize("smoothing", ["search", 0.5, None])
def test_a_recipe_that_spares_the_maxima_gives_the_same_bytes_with_them(smoothing, tiny_model, build):
    recipes = [replace(recipe, smoothing=smoothing, rounding="nearest") for recipe in RECIPES.values()]
    sparing = [recipe for recipe in recipes if not recipe.needs_maxima]
    assert bool(sparing) == (smoothing != 0.5)
    text = {"sequences": random_sequences(24, 64), "held_out": random_sequences(0)}  # more tokens than are sampled
    for recipe, beside in zip(sparing, build(tiny_model, *sparing, recipes[0], **text), strict=False):
        assert weights_of(build(tiny_model, recipe, **text)[0]) == weights_of(beside), recipe.method


def test_stored_types_and_shared_scales(tiny_model, build):
    fp8, int8, int4 = (
        Checkpoint(result["folder"])
        for result in build(tiny_model, RECIPES["fp8"], RECIPES["smoothquant_int8"], RECIPES["awq_w4a16"])
    )
    down = "model.layers.0.mlp.down_proj"
    assert fp8.tensor(f"{down}.weight").dtype == torch.float8_e4m3fn
    assert int8.tensor(f"{down}.weight").dtype == torch.int8
    assert int4.tensor(f"{down}.weight_packed").shape == (256, 768 // 8)
    assert int4.tensor(f"{down}.weight_shape").tolist() == [256, 768]
    assert [checkpoint.scheme for checkpoint in (fp8, int4)] == [RECIPES["fp8"].scheme, RECIPES["awq_w4a16"].scheme]
    q, k, v = (fp8.linear(f"model.layers.0.self_attn.{name}_proj") for name in "qkv")
    assert q.scale == k.scale == v.scale and q.input_scale == k.input_scale == v.input_scale


def test_excluded_linears_go_together_and_stay_unquantized(tiny_model, build):
    (result,) = build(tiny_model, replace(RECIPES["smoothquant_int8"], exclude=("layers.1.*.k_proj",)))
    checkpoint = Checkpoint(result["folder"])
    names = [f"model.layers.1.self_attn.{name}_proj" for name in "qkv"]
    assert checkpoint.config.quantization["ignore"] == ["model.embed_tokens", "lm_head", *names]
    assert all(checkpoint.linear(name).scale is None for name in names)
    assert result["quality"]["kl"] < 0.002  # v_proj still carries the smoothing of o_proj


@pytest.mark.parametrize("cache", ["fp8", "int8"])
def test_the_kv_cache_is_scaled_and_its_loss_counted(cache, tiny_model, build):
    recipe = RECIPES["smoothquant_int8"]
    plain, cached = build(tiny_model, recipe, replace(recipe, scheme=replace(recipe.scheme, kv_cache=cache)))
    key_scale, value_scale = Checkpoint(cached["folder"]).kv_scales("model.layers.1.self_attn")
    assert 0 < key_scale == value_scale < 0.1
    assert plain["quality"]["kl"] < cached["quality"]["kl"] < 0.01


def test_an_fp8_kv_cache_rounds_the_queries_too(tiny_model, build):
    def shrink_queries(tensors):
        """Below FP8's least value, in a model that computes what it did before."""
        for layer in ("model.layers.0.self_attn.", "model.layers.1.self_attn."):
            tensors[f"{layer}q_proj.weight"] /= 2**14
            tensors[f"{layer}k_proj.weight"] *= 2**14
            tensors[f"{layer}v_proj.weight"] *= 2**14  # K and V share a scale
            tensors[f"{layer}o_proj.weight"] /= 2**14

    recipe = replace(RECIPES["fp8_dynamic"], rounding="nearest")
    recipes = [replace(recipe, scheme=replace(recipe.scheme, kv_cache=cache)) for cache in ("fp8", None)]
    before = [result["quality"]["kl"] for result in build(tiny_model, *recipes)]
    edit_weights(tiny_model, shrink_queries)
    after = [result["quality"]["kl"] for result in build(tiny_model, *recipes)]
    assert after[0] > 3 * before[0] and after[1] == pytest.approx(before[1], rel=0.1)


def test_stored_probes_are_those_of_the_stored_weights(tiny_model, build):
    prompts = random_sequences(4, 48).tolist()
    (result,) = build(tiny_model, RECIPES["awq_w4a8"], probe_prompts=prompts)
    probes = read_manifest(result["folder"])["probes"]
    assert len(probes) == 4 * 41 and all(probe.pop("original") for probe in probes)
    assert probes == compute_probes(result["folder"], prompts)


def test_a_large_checkpoint_is_sharded(tiny_model, build, monkeypatch):
    (whole,) = build(tiny_model, RECIPES["fp8"])
    monkeypatch.setattr(writer, "_SHARD_BYTES", 500_000)
    (sharded,) = build(tiny_model, RECIPES["fp8"])
    assert len(list(sharded["folder"].glob("model-*-of-*.safetensors"))) > 2
    ids = random_sequences(1)
    assert torch.equal(replay(sharded["folder"], ids), replay(whole["folder"], ids))


def test_solving_in_blocks_of_rows_changes_nothing(tiny_model, build, monkeypatch):
    (whole,) = build(tiny_model, RECIPES["awq_w4a16"])
    monkeypatch.setattr(rounding, "_SOLVE_ELEMENTS", 100 * 768)
    (blocked,) = build(tiny_model, RECIPES["awq_w4a16"])
    for name in Checkpoint(tiny_model).config.shape.layers[0].linears():
        first, second = (Checkpoint(result["folder"]).linear(name) for result in (whole, blocked))
        assert (first.weight == second.weight).float().mean() > 0.99


def stand_in_small_gpu(monkeypatch, sequences_that_fit):
    run = Batch.run

    def run_or_fail(batch, *arguments):
        if (
            batch.ids.shape[1] == 64 and len(batch.ids) > sequences_that_fit
        ):  # a dummy model's are shorter, and on the CPU
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(batch, *arguments)

    monkeypatch.setattr(Batch, "run", run_or_fail)


def test_running_out_of_memory_retries_with_a_smaller_batch(tiny_model, build, monkeypatch, caplog):
    (expected,) = build(tiny_model, RECIPES["fp8"], batch_size=2)
    stand_in_small_gpu(monkeypatch, 2)
    (retried,) = build(tiny_model, RECIPES["fp8"], batch_size=16)
    assert "batches of 2 sequences" in caplog.text
    assert weights_of(retried) == weights_of(expected)


def test_gradients_and_scoring_halve_their_batches_too(tiny_model, build, monkeypatch):
    without_bfloat16(monkeypatch)  # whose sums depend on the batches
    recipes = thorough(RECIPES["awq_w4a16"]), replace(RECIPES["awq_w4a16"], budget=Budget(6, None))
    options = {"held_out": random_sequences(9, seed=1), "batch_size": 1}
    expected = build(tiny_model, *recipes, **options)
    stand_in_small_gpu(monkeypatch, 1)
    for roomy, retried in zip(expected, build(tiny_model, *recipes, **options), strict=True):
        assert retried["quality"]["kl"] == pytest.approx(roomy["quality"]["kl"], rel=0.05)
        assert retried["size_bytes"] == roomy["size_bytes"]
        stored = score(retried["folder"], tiny_model, options["held_out"])
        assert stored["kl"] == pytest.approx(retried["quality"]["kl"], rel=1e-3)


@pytest.mark.oracle
def test_samples_of_unequal_length_score_as_each_does_alone(tiny_model, build, monkeypatch):
    without_bfloat16(monkeypatch)
    held_out = [random_sequences(1, length, seed=length)[0] for length in (150, 3, 41, 47, 48, 17, 42, 131)]
    calibration = [random_sequences(1, length)[0] for length in (64, 64, 20, 33, 64)]
    (result,) = build(tiny_model, RECIPES["awq_w4a16"], sequences=calibration, held_out=held_out)
    original, quantized = (
        torch.cat([reference_log_probabilities(folder, ids[None])[0] for ids in held_out])
        for folder in (tiny_model, result["folder"])
    )
    assert result["quality"]["tokens"] == len(original)
    assert result["quality"]["kl"] == pytest.approx(
        float((original.exp() * (original - quantized)).sum(1).mean()), 0.02
    )


def test_running_out_of_memory_for_good_names_the_remedies(tiny_model, build, monkeypatch):
    stand_in_small_gpu(monkeypatch, 0)
    with pytest.raises(NeoError, match="calib_max_seq_length"):
        build(tiny_model, RECIPES["fp8"])
