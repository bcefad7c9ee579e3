"""The fields of other servers' APIs that ask for what this server cannot do.

Each has its remedy, and then the values that ask for nothing. A field that only tunes one of these,
such as `mirostat_tau`, or that bears on no reply, such as `user`, needs no row.
"""

from typing import Any

Table = dict[str, tuple[Any, ...]]

_SAMPLER = "Sample with temperature, top_k, top_p and min_p."
_REPEATS = "Use repetition_penalty, presence_penalty or frequency_penalty."
_GRAMMAR = "Use response_format, or structured_outputs with json, regex, choice or grammar."
_TOKENS = "Ask for logprobs, which names each token."
_TEXT = "The model reads and writes only text."
_LIMIT = "Use max_tokens."
_ADAPTER = "Serve it with --adapter, and name it as the model."
_OMIT = "Leave it out."
_CHAT = "Use /v1/chat/completions."
_COMPLETIONS = "Use /v1/completions."

EVERYWHERE: Table = {
    # vLLM's
    "ec_transfer_params": (_OMIT, {}),
    "guided_whitespace_pattern": (_OMIT, ""),
    "kv_transfer_params": (_OMIT, {}),
    "length_penalty": ("There is no beam search.", 1),
    "logits_processors": (_OMIT, []),
    "logprob_token_ids": (_TOKENS, []),
    "priority": ("Clients share the slots evenly.", 0),
    "prompt_embeds": ("Give the prompt as text or as token ids.",),
    "prompt_logprobs": ("Use /v1/completions with echo and logprobs.",),
    "repetition_detection": (_REPEATS, {}),
    "return_prompt_text": (_OMIT, False),
    "return_token_ids": (_TOKENS, False),
    "return_tokens_as_token_ids": (_TOKENS, False),
    "structural_tag": (_GRAMMAR, ""),
    "use_beam_search": ("Ask for n choices with logprobs, and pick one.", False),
    "vllm_xargs": (_OMIT, {}),
    "watermarking": (_OMIT, False),
    # llama.cpp's
    "adaptive_target": (_SAMPLER, -1),
    "dry_multiplier": (_REPEATS, 0),
    "dynatemp_range": (_SAMPLER, 0),
    "grammar_lazy": (_OMIT, False),
    "grammar_triggers": (_OMIT, []),
    "image_data": (_TEXT, []),
    "lora": (_ADAPTER, []),
    "min_keep": (_SAMPLER, 0, 1),
    "mirostat": (_SAMPLER, 0),
    "n_indent": (_OMIT, 0),
    "n_probs": ("Use logprobs.", 0),
    "post_sampling_probs": ("logprobs are the model's own, before any setting.", False),
    "preserved_tokens": (_TOKENS, []),
    "response_fields": (_OMIT, []),
    "return_progress": (_OMIT, False),
    "return_tokens": (_TOKENS, False),
    "samplers": ("Their order is fixed: penalties, temperature, top_k, top_p and min_p.", []),
    "t_max_predict_ms": (_LIMIT, 0, -1),
    "tfs_z": (_SAMPLER, 1),
    "timings_per_token": ("See /metrics.", False),
    "top_n_sigma": (_SAMPLER, 0, -1),
    "typical_p": (_SAMPLER, 1),
    "xtc_probability": (_SAMPLER, 0),
    # transformers', which clients of other servers send
    "do_sample": ("Use a temperature of 0.", True),
    "max_new_tokens": (_LIMIT,),
    "min_new_tokens": ("Use min_tokens.", 0),
    "no_repeat_ngram_size": (_REPEATS, 0),
    "num_beams": ("Ask for n choices with logprobs, and pick one.", 1),
    "stop_strings": ("Use stop.", []),
    "top_a": (_SAMPLER, 0),
    # SGLang's
    "custom_logit_processor": (_OMIT, ""),
    "lora_path": (_ADAPTER, ""),
    "no_stop_trim": ("Use include_stop_str_in_output.", False),
    "stop_regex": ("Use stop.", "", []),
    # Ollama's and Anthropic's
    "format": (_GRAMMAR, ""),
    "options": ("Give each setting as a field of the request.", {}),
    "stop_sequences": ("Use stop.", []),
    "system": ("Give it as the first message, with the role system.", ""),
    # OpenAI's
    "audio": (_TEXT,),
    "function_call": ("Use tool_choice.", "none"),
    "functions": ("Use tools.", []),
    "modalities": (_TEXT, ["text"], []),
    "moderation": (_OMIT,),
    "suffix": ("The model only continues a text.", ""),
    "verbosity": ("The model has no such setting.", "medium"),
    "web_search_options": ("Offer the model a search function in tools.",),
}

IN_CHATS: Table = {
    "add_special_tokens": ("The template alone writes special tokens.", False),
    "chat_template": ("Put the template in the model's folder, as chat_template.jinja.",),
    "echo": (_COMPLETIONS, False),
    "generation_prompt": ("Use continue_final_message.", ""),
    "parse_tool_calls": ('Use a tool_choice of "none".', True),
    "reasoning": ("Use reasoning_effort.", {}),
}

IN_RESPONSES: Table = {
    **{name: details for name, details in IN_CHATS.items() if name != "reasoning"},
    "background": ("Use stream.", False),
    "context_management": (_OMIT, []),
    "conversation": ("Use previous_response_id.",),
    "logprobs": ("Use top_logprobs, or include.", False),
    "messages": ("Use input.",),
    "prompt": ("Use instructions and input.",),
    "reasoning_effort": ("Use reasoning.effort.",),
    "truncation": ("Shorten the input.", "disabled"),
}

IN_COMPLETIONS: Table = {
    **dict.fromkeys(("reasoning_budget", "reasoning_budget_tokens"), (_CHAT, -1)),
    **dict.fromkeys(("thinking_token_budget", "thinking_budget_tokens"), (_CHAT, -1)),
    "chat_template": (_CHAT,),
    "chat_template_kwargs": (_CHAT, {}),
    "documents": (_CHAT, []),
    "reasoning_effort": (_CHAT, "none"),
    "tool_choice": (_CHAT, "none", "auto"),
    "tools": (_CHAT, []),
    "top_logprobs": ("Give the count as logprobs.", 0),
}
