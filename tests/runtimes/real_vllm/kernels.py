"""Plain torch in place of the kernels that vLLM's CPU build lacks.

Reading the scheme, choosing what is quantized, and loading and fusing weights and scales all remain vLLM's own work.
"""

import importlib
from types import SimpleNamespace

import torch
from compressed_tensors.compressors import unpack_from_int32
from vllm import _custom_ops
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.scaled_mm.cpu import CPUInt8ScaledMMLinearKernel
from vllm.model_executor.layers.activation import SiluAndMul, SwigluOAIAndMul
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fusion import fused_act_quant
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors_embedding
from vllm.model_executor.layers.quantization.utils.quant_utils import unpack_quantized_values_into_int32
from vllm.platforms import PlatformEnum
from vllm.scalar_type import scalar_types

EXPERT_METHODS = "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe"


def stand_in_for_fp8_linears():
    """Nothing there rounds to FP8, and torch's FP8 product takes a second a token on a CPU."""

    def round_to_fp8(values, scale):
        return (values.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale

    def multiply(left, right, scale_a, scale_b, out_dtype, bias=None):
        return ((left.float() @ right.float()) * scale_a * scale_b + (0 if bias is None else bias)).to(out_dtype)

    _custom_ops.scaled_fp8_quant, torch._scaled_mm = round_to_fp8, multiply
    fused_act_quant._FUSED_ACT_QUANT.clear()  # CUDA kernels too; without them vLLM takes its unfused path


def stand_in_for_quantized_experts():
    """Those for INT8 and INT4 need Intel's AMX, and there is none for our FP8."""
    for file, chooser, method in (
        ("w8a8_fp8", "select_fp8_moe_backend", "CompressedTensorsW8A8Fp8MoEMethod"),
        ("w8a8_int8", "select_int8_moe_backend", "CompressedTensorsW8A8Int8MoEMethod"),
        ("wna16", "select_wna16_moe_backend", "CompressedTensorsWNA16MoEMethod"),
    ):
        module = importlib.import_module(f"{EXPERT_METHODS}.compressed_tensors_moe_{file}")
        setattr(module, chooser, lambda **_: (None, CPUUnquantizedExperts))
        kind = getattr(module, method)
        kind.process_weights_after_loading = kind.get_fused_moe_quant_config = lambda self, layer: None
        kind.apply = _run_experts


def stand_in_for_embedding_lookups():
    """The kernel is Triton's."""

    def look_up(ids, packed, scale, hidden, bits):
        codes = unpack_from_int32(packed[ids], bits, torch.Size([len(ids), hidden])).float()
        return (codes.view(len(ids), scale.shape[1], -1) * scale[ids, :, None].float()).flatten(1).to(scale.dtype)

    compressed_tensors_embedding._dequant_gather_triton = look_up


def emulate_nvfp4():
    """vLLM has an emulation of its own, which it offers only on GPUs."""
    linear._POSSIBLE_NVFP4_KERNELS[PlatformEnum.CPU] = [linear.EmulationNvFp4LinearKernel]


def keep_int8_weights():
    """The INT8 kernel drops a weight once it has packed it, and latent attention then asks for that weight's device."""
    pack = CPUInt8ScaledMMLinearKernel.process_weights_after_loading

    def pack_and_keep(kernel, layer):
        weight = layer.weight
        pack(kernel, layer)
        layer.weight = weight if layer.weight is None else layer.weight

    CPUInt8ScaledMMLinearKernel.process_weights_after_loading = pack_and_keep


def stand_in_for_int8_products():
    """For a CPU without VNNI, where oneDNN's sums saturate at 16 bits and a product is wrong by a fifth."""

    def multiply(operands, codes, output, input_scale, _zero_point, _adjustment, bias):
        product = (codes.float() @ operands.weight.float()) * input_scale * operands.scale.flatten()
        return output.copy_(product + (0 if bias is None else bias))

    _custom_ops.onednn_scaled_mm = multiply
    _custom_ops.create_onednn_scaled_mm = lambda weight, scale, *_: SimpleNamespace(
        weight=weight, scale=scale, n=weight.shape[1]
    )


def stand_in_for_int4_products():
    """For a CPU without AVX-512. The weight is in blocks of 16 outputs. It and the zero points are packed by output."""

    def unpack(packed):
        return unpack_quantized_values_into_int32(packed, scalar_types.uint4, 1).float()

    def multiply(input, q_weight, scales, zeros, bias, **_):
        codes = unpack(q_weight.view(len(q_weight), -1, 2).transpose(0, 1).flatten(1))  # [K, N]
        groups = codes.unflatten(0, (len(scales), -1)) - (8 if zeros is None else unpack(zeros)[:, None])
        product = input.float() @ (groups * scales[:, None]).flatten(0, 1)
        return (product + (0 if bias is None else bias)).to(input.dtype)

    if not hasattr(torch.ops._C, "cpu_gemm_wna16"):
        _custom_ops.cpu_gemm_wna16 = multiply


def _run_experts(method, layer, x, topk_weights, topk_ids, **_):
    activate = {"silu": SiluAndMul.forward_native, "swigluoai": _clamped_swiglu}[layer.activation.value]
    output = torch.zeros_like(x, dtype=torch.float32)
    for expert in topk_ids.unique().tolist():
        tokens, slots = (topk_ids == expert).nonzero(as_tuple=True)
        shares = topk_weights[tokens, slots, None]
        before, after = (shares, 1) if layer.apply_router_weight_on_input else (1, shares)
        inner = activate(_product(layer, "w13", expert, (x[tokens] * before).to(x.dtype)))
        output[tokens] += _product(layer, "w2", expert, inner) * after
    return output.to(x.dtype)


def _clamped_swiglu(rows):
    activation = SwigluOAIAndMul.__new__(SwigluOAIAndMul)  # its constructor wants the configuration of a loading model
    vars(activation).update(alpha=1.702, limit=7.0)
    return activation.forward_native(rows)


def _product(layer, stack, expert, rows):
    if hasattr(layer, f"{stack}_weight_packed"):
        packed = getattr(layer, f"{stack}_weight_packed")[expert]
        codes = unpack_from_int32(packed, 4, torch.Size([len(packed), rows.shape[1]]))
    else:
        codes = getattr(layer, f"{stack}_weight")[expert]
    scale = getattr(layer, f"{stack}_weight_scale")[expert].float()
    scale = scale if scale.dim() == 2 else scale.reshape(-1, 1)
    weight = codes.float().view(len(scale), -1, scale.shape[1], codes.shape[1] // scale.shape[1])
    weight = (weight * scale[:, None, :, None]).view(codes.shape)
    inputs = rows.float()
    if not hasattr(layer, f"{stack}_weight_packed"):
        inputs = _rounded(inputs, codes.dtype, getattr(layer, f"{stack}_input_scale"))
    bias = getattr(layer, f"{stack}_bias", None)
    return (inputs @ weight.T + (0 if bias is None else bias[expert])).to(rows.dtype)


def _rounded(rows, dtype, static_scales):
    """Of static scales, vLLM keeps the largest for all experts."""
    largest = 127 if dtype == torch.int8 else 448
    scale = rows.abs().amax(1, True).clamp(min=1e-12) / largest if static_scales is None else static_scales.max()
    scaled = (rows / scale).clamp(-largest, largest)
    return (scaled.round() if dtype == torch.int8 else scaled.to(dtype).float()) * scale
