"""What a draft gains on a request to edit a text, and what it costs where it cannot help."""

import statistics

from benchmarks.decode_models import language_model
from benchmarks.race import Options
from benchmarks.tables import print_table
from zoo.decoding.drafts import LOOKUP
from zoo.generate import Decoder, Sampling
from zoo.loading.drafts import load_draft

NEW_TOKENS = 160
_CODE = """def total_price(items, tax):
    total = 0
    for item in items:
        if item.quantity < 0:
            raise ValueError("a quantity cannot be negative")
        price = item.price * item.quantity
        if item.discount:
            price = price * (1 - item.discount)
        total = total + price
    shipping = 0 if total > 50 else 5
    return round(total * (1 + tax) + shipping, 2)"""
_LETTER = (
    "Dear customer, thank you for you order. The parcel left our warehouse on Monday and should "
    "reach you within five working days. If nobody is at home, the driver will leave a card that "
    "tells you where to colect it. You can return any item within thirty days, as long as it is "
    "unused and in its original box. Please write to us if you have any questions."
)
REQUESTS = {
    "edit code": f"Rename total_price to bill in this code:\n\n```python\n{_CODE}\n```",
    "edit prose": f"Repeat this text with its spelling corrected:\n\n{_LETTER}",
    "a story": "Write a story about a lighthouse.",
    "an answer": "Why is the sky blue?",
}
_SAMPLED = "a story", "an answer"


def drafting(options: Options) -> bool:
    name = options.model or "smollm2"
    model, tokenizer = language_model(name, options.device, options.dtype, options.quantize)
    draft = load_draft(options.draft or LOOKUP, model, tokenizer)
    decoders, rows, agree = [Decoder(model, tokenizer, each) for each in (None, draft)], [], True
    for title, request in REQUESTS.items():
        prompt = tokenizer.encode_chat([{"role": "user", "content": request}])
        sampling, rates, replies = Sampling(0.8 * (title in _SAMPLED), seed=0), ([], []), []
        for _ in range(1 + options.rounds):  # The first compiles.
            for decoder, found in zip(decoders, rates, strict=True):
                reply = decoder.generate(prompt, options.new_tokens or NEW_TOKENS, sampling)
                replies.append("".join(reply))
                found.append(len(reply.seconds[1:]) / sum(reply.seconds[1:]))
        plain, drafted = (statistics.median(found[1:]) for found in rates)
        is_same = len(set(replies)) == 1
        agree &= is_same or options.dtype != "fp32"  # Rounding decides a near tie.
        speeds = f"{plain:,.1f}", f"{drafted:,.1f}", f"{drafted / plain:.2f}x"
        rows.append([title, str(len(reply.tokens)), *speeds, "yes" if is_same else "no"])
    print(f"\n{name} with --draft {options.draft or LOOKUP}, in tokens a second after the first")
    print_table(["request", "tokens", "plain", "with the draft", "ratio", "same text"], rows)
    return agree
