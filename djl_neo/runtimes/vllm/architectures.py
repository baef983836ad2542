"""The architectures that vLLM has, for a host without it. `make test-vllm-gpus` holds these tables to its registry.

vLLM has a class of its own for some, and runs most others through the class in transformers.
"""

import re
from collections.abc import Iterator

from djl_neo.errors import InputError
from djl_neo.host.gpus import dotted
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.vllm import options

FIRST, LAST = (0, 23), (0, 33)  # the versions that the tables were taken from


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Of transformers' classes, those that vLLM can run in neither way: in both versions, and in the last alone.
LACKING = _words("""
    BigBirdForCausalLM CodeGenForCausalLM CpmAntForCausalLM GPTNeoForCausalLM GPTNeoXJapaneseForCausalLM
    MegatronBertForCausalLM MvpForCausalLM OpenAIGPTLMHeadModel ProphetNetForCausalLM RemBertForCausalLM
    RoFormerForCausalLM RwkvForCausalLM TrOCRForCausalLM XGLMForCausalLM XLMWithLMHeadModel XLNetLMHeadModel
""")
LACKING_IN_THE_LAST = _words("""
    MptForCausalLM
""")
# Its own classes in either version, each by its `stem`.
OWN = _words("""
    AXK1 Afmoe AliceAI Alpamayo2Super Apertus Aquila AquilaModel Arcee Arctic Aria AudioFlamingo3 AyaVision Bagel
    BaiChuan Baichuan BailingMoe BailingMoeV2 BailingMoeV2_5 BailingMoeV3 BailingMoeV3VL Bamba Beam Bee Blip2 Bloom
    Chameleon ChatGLM ChatGLMModel Cheers Cohere Cohere2 Cohere2Moe Cohere2Vision CohereAsr CohereCompass Cosmos3
    Cosmos3Edge Cwm Dbrx DeciLM Deepseek DeepseekOCR DeepseekOCR2 DeepseekV2 DeepseekV3 DeepseekV32 DeepseekV4
    DeepseekV41 DeepseekVLV2 DiffusionGemmaForBlockDiffusion DomynEdge Dory Dots1 Dots3Note DotsOCR Eagle2_5_VL Emu3
    Ernie4_5 Ernie4_5_Moe Ernie4_5_VLMoe Exaone Exaone4 Exaone4_5_ ExaoneMoE ExaoneMoe Fairseq2Llama Falcon FalconH1
    FalconMamba FireRedASR2 FireRedLID FlexOlmo Flint FunASR FunAudioChat Fuyu GLM4V GPT2LMHeadModel GPTBigCode GPTJ
    GPTNeoX Gemma Gemma2 Gemma3 Gemma3n Gemma4 Gemma4Unified Glm Glm4 Glm4Moe Glm4MoeLite Glm4v Glm4vMoe Glm5Next
    GlmAsr GlmMoeDsa GlmOcr GptOss Granite Granite4Vision GraniteMoe GraniteMoeHybrid GraniteMoeSWA GraniteMoeShared
    GraniteSWA GraniteSpeech GraniteSpeechPlus GritLM Grok1 Grok1Model H2OVLChatModel HCXVision HCXVisionV2 HYV3
    HYV4 HfMoondream HrmText HunYuanDenseV1 HunYuanMoEV1 HunYuanVL HyperCLOVAX IQuestCoder IQuestLoopCoder Idefics3
    Inkling InternLM InternLM2 InternLM2VE InternLM3 InternS1 InternS1Pro InternS2Mobius InternS2Preview InternVL
    InternVLChatModel Isaac Jais2 Jamba K2Horizon KananaV Keye KeyeVL1_5 KimiK25 KimiK3 KimiLinear KimiVL Kolibri1
    LLaMA Laguna Lfm2 Lfm2Moe Lfm2Vl LightOnOCR Llama Llama4 Llama_Nemotron_Nano_VL Llava LlavaNext LlavaNextVideo
    LlavaOnevision LlavaOnevision2 LongcatFlash LongcatFlashNgram MPT Mamba Mamba2 Mantis Mellum MiDashengLMModel
    MiMo MiMoV2 MiMoV2Flash MiMoV2Omni MiniCPM MiniCPM3 MiniCPMO MiniCPMOcr MiniCPMV MiniCPMV4_6 MiniCPMV4_7 MiniMax
    MiniMaxM1 MiniMaxM2 MiniMaxM3Sparse MiniMaxText01 MiniMaxVL01 Ministral3 Mistral Mistral3 MistralLarge3 Mixtral
    Molmo Molmo2 Moondream3 MoonshotKimia MossAudioModel MossTranscribeDiarize Mpt MuseGlimmer MuseSpark
    MusicFlamingo NVLM_D Nanbeige Nemotron NemotronH NemotronHPuzzle NemotronH_Nano_Omni_Reasoning_V3
    NemotronH_Nano_VL_V2 NemotronH_Omni_Reasoning_V3 NemotronH_Super_Omni_Reasoning_V3 NemotronParse OPT Olmo Olmo2
    Olmo3 OlmoHybrid Olmoe OpenCUA OpenPanguVL OpenVLAForActionPrediction Orion Ouro Ovis Ovis2_5 Ovis2_6
    Ovis2_6_Moe PaddleOCRVL PaliGemma PanguEmbedded PanguProMoEV2 PanguUltraMoE Param2MoE Persimmon Phi Phi3 Phi3V
    Phi4ForCausalLMV Phi4MM PhiMoE Pixtral Plamo2 Plamo3 QWenLMHeadModel QianfanOCR Qwen2 Qwen2Audio Qwen2Moe
    Qwen2VL Qwen2_5Omni Qwen2_5OmniModel Qwen2_5_VL Qwen3 Qwen3ASR Qwen3ASRRealtimeGeneration Qwen3Moe Qwen3Next
    Qwen3OmniMoe Qwen3VL Qwen3VLMoe Qwen3_5 Qwen3_5Moe Qwen4Exp QwenVL R RW RadioMBartPrefix Rnj1 SarvamMLA
    SarvamMoE SeedOss SkyworkR1VChatModel SmolLM3 SmolVLM Solar StableLMEpoch StableLm Starcoder2 Step1 Step3Text
    Step3VL Step3p5 Step3p7 Step5 StepVL Tarsier Tarsier2 TeleChat TeleChat2 TeleChat3 TeleFLM UltravoxModel
    UnlimitedOCR VaultGemma VibeVoiceAsr Voxtral VoxtralRealtimeGeneration Whisper Xverse Zamba2
""")


def stem(name: str) -> str:
    return re.sub("ForCausalLM$|ForConditionalGeneration$", "", name)


def check(plan: Plan) -> None:
    name, version = plan.config.architecture_name, plan.runtime_version
    if _tables_apply(plan) and (name in LACKING or (version == LAST and name in LACKING_IN_THE_LAST)):
        raise InputError(f"vLLM {dotted(version)} cannot run {name}; set option.runtime=embedded.")


def warnings(plan: Plan) -> Iterator[str]:
    config = plan.config
    if _tables_apply(plan) and not config.shape.known and stem(config.architecture_name) not in OWN:
        yield (
            f"Neither vLLM {dotted(plan.runtime_version)} nor this host's transformers has {config.architecture_name}, "
            "so the server will not start unless its image adds it."
        )


def _tables_apply(plan: Plan) -> bool:
    another_class = "architectures" in options.given(plan, "hf_overrides") or plan.config.has_custom_code
    return FIRST <= plan.runtime_version <= LAST and not another_class
