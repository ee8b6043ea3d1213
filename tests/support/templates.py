"""The names of the real chat templates that `.ci/fetch-vocabularies` gets."""

QWEN3, QWEN35, CODER, GPT_OSS = "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "Qwen3-Coder", "openai-gpt-oss-120b"
GEMMA, MUSE, MAGISTRAL = "google-gemma-4-31B-it", "muse-glimmer", "mistralai-Ministral-3-14B-Reasoning-2512"
LLAMA = "meta-llama-Llama-3.1-8B-Instruct"
WITH_CALLS = [
    *(QWEN3, QWEN35, CODER, GPT_OSS, GEMMA, MUSE, MAGISTRAL, LLAMA, "Qwen-Qwen2.5-7B-Instruct"),
    *("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "NVIDIA-Nemotron-Nano-v2", "GLM-4.6", "GLM-4.7-Flash", "MiniMax-M2"),
    *("Kimi-K2-Instruct", "Kimi-K2-Thinking", "moonshotai-Kimi-K2", "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"),
    *("deepseek-ai-DeepSeek-V3.1", "deepseek-ai-DeepSeek-V3.2", "deepseek-ai-DeepSeek-V4"),
    *("deepseek-ai-DeepSeek-V4-Flash-0731", "Mistral-Small-3.2-24B-Instruct-2506"),
    *("mistralai-Mistral-Nemo-Instruct-2407", "unsloth-mistral-Devstral-Small-2507"),
]
OTHERS = [
    *("google-gemma-2-2b-it", "microsoft-Phi-3.5-mini-instruct", "Qwen-QwQ-32B", "meta-llama-Llama-3.2-3B-Instruct"),
    *("meta-llama-Llama-3.3-70B-Instruct", "NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "HuggingFaceTB-SmolLM3-3B"),
    *("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "llama-cpp-deepseek-r1"),
]
