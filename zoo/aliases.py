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
    **{f"resnet{size}": f"timm/resnet{size}.a1_in1k" for size in (18, 34, 50, 101, 152)},
    "bert": "google-bert/bert-base-uncased",
    "bert-large": "google-bert/bert-large-uncased",
}
