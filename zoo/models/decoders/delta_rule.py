"""The gated delta rule (Yang et al., 2024): linear attention whose memory S is a matrix that maps
keys to values. Each token fades it by α, and corrects what it recalls for the token's key by β:

    S ← α S;    S ← S + k (β (v - Sᵀ k))ᵀ;    output = Sᵀ q

Queries, keys and values are [batch, heads, time, size], and `log_decay` (log α) and `strength` (β)
are [batch, heads, time]. All is float32. Both forms return the outputs and the last state.
"""

import engine
import engine.nn.functional as F
from engine import Tensor

CHUNK = 64


def one_token(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    state = state * log_decay.exp()[..., None]
    recalled = (key.mT * state).sum(2, keepdim=True)
    state = state + key.mT * (strength[..., None] * (value - recalled))
    return (query.mT * state).sum(2, keepdim=True), state


def in_chunks(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    log_decay: Tensor,
    strength: Tensor,
    state: Tensor,
    documents: Tensor,
) -> tuple[Tensor, Tensor]:
    """Within a chunk all is matrix products, and only the state passes from chunk to chunk.

    `documents` [batch, time] rises wherever the state is to be emptied. `state` is document 0's.
    """
    time = keys.shape[2]
    size = min(CHUNK, 1 << (time - 1).bit_length())

    def chunked(x: Tensor) -> Tensor:
        """[batch, heads, chunks, size, features]. The padding leaves the state as it is."""
        return F.pad(x, (0, 0, 0, -time % size)).unflatten(2, (-1, size))

    queries, keys, values = map(chunked, (queries, keys, values))
    strength, faded = chunked(strength[..., None]), chunked(log_decay[..., None]).cumsum(3)
    last = documents[:, -1:, None, None, None]
    documents = chunked(documents[:, None, :, None] - last[..., 0]) + last
    before = F.pad(documents[:, :, :-1, -1:], (0, 0, 0, 0, 1, 0))  # as each chunk starts
    places = engine.arange(size, device=keys.device)

    # What is left at each token, of each earlier token of the chunk and of the state before it.
    sees = (places[:, None] >= places) & (documents == documents.mT)
    between = engine.where(sees, faded - faded.mT, -engine.inf).exp()
    from_state = faded.exp() * (documents == before)

    # The corrections depend on each other, by a triangular system, and linearly on the state.
    solve = _inverse_of_identity_plus((strength * keys) @ keys.mT * between, places)
    own, through_state = solve @ (strength * values), solve @ (strength * from_state * keys)
    written = (keys * between[..., -1:, :].mT).mT
    states, corrections = [], []
    for own_part, state_part, key_part, kept in zip(
        *(x.unbind(2) for x in (own, through_state, written, from_state[..., -1:, :])), strict=True
    ):
        states.append(state)
        corrections.append(own_part - state_part @ state)
        state = kept * state + key_part @ corrections[-1]

    outputs = (from_state * queries) @ engine.stack(states, dim=2)
    outputs = outputs + (queries @ keys.mT * between) @ engine.stack(corrections, dim=2)
    return outputs.flatten(2, 3)[:, :, :time], state


def _inverse_of_identity_plus(matrix: Tensor, places: Tensor) -> Tensor:
    """Only what lies below the matrix's diagonal counts. Each step joins the inverses of pairs of
    diagonal blocks, which unlike a power series loses no digits where keys repeat."""
    rows, columns = places[:, None], places

    def joining(block: int) -> Tensor:
        return matrix * ((rows // block == columns // block + 1) & (rows // block % 2 == 1))

    inverse, block = (rows == columns).float() - joining(1), 2
    while block < len(places):
        inverse, block = inverse - inverse @ joining(block) @ inverse, 2 * block
    return inverse
