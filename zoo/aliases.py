"""Short names for models on the Hugging Face hub. Each downloads without an account."""

ALIASES = {
    "gpt2": "openai-community/gpt2",
    "gpt2-medium": "openai-community/gpt2-medium",
    "gpt2-large": "openai-community/gpt2-large",
    "gpt2-xl": "openai-community/gpt2-xl",
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "llama3": "unsloth/Llama-3.2-1B-Instruct",
    "llama3-3b": "unsloth/Llama-3.2-3B-Instruct",
    "llama3-8b": "unsloth/Meta-Llama-3.1-8B-Instruct",
    **{
        f"qwen2.5{short}": f"Qwen/Qwen2.5-{size}-Instruct"
        for short, size in (("", "0.5B"), ("-1.5b", "1.5B"), ("-7b", "7B"))
    },
    "qwen3": "Qwen/Qwen3-0.6B",
    **{f"qwen3-{size}b": f"Qwen/Qwen3-{size}B" for size in (1.7, 4, 8)},
    "qwen3-30b": "Qwen/Qwen3-30B-A3B",
    "qwen3.5": "Qwen/Qwen3.5-0.8B",
    **{f"qwen3.5-{size}b": f"Qwen/Qwen3.5-{size}B" for size in (4, 9)},
    "gemma2": "unsloth/gemma-2-2b-it",
    "gemma3": "unsloth/gemma-3-1b-it",
    **{f"gemma3-{size}": f"unsloth/gemma-3-{size}-it" for size in ("270m", "4b")},
    "gemma4": "google/gemma-4-E2B-it",
    "mistral": "unsloth/mistral-7b-instruct-v0.3",
    "phi3": "microsoft/Phi-3.5-mini-instruct",
    "phi4-mini": "microsoft/Phi-4-mini-instruct",
    "smollm3": "HuggingFaceTB/SmolLM3-3B",
    "olmo2": "allenai/OLMo-2-0425-1B-Instruct",
    "granite": "ibm-granite/granite-3.3-2b-instruct",
    "gpt-oss": "openai/gpt-oss-20b",
    **{f"resnet{size}": f"timm/resnet{size}.a1_in1k" for size in (18, 34, 50, 101, 152)},
    "bert": "google-bert/bert-base-uncased",
    "bert-large": "google-bert/bert-large-uncased",
}
