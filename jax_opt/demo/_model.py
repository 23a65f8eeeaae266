"""A small byte-level transformer. It computes in the dtype of its weights."""

import flax.linen as nn
import jax

VOCABULARY = 256
CONTEXT = 64


class Transformer(nn.Module):
    width: int = 64
    layers: int = 2
    heads: int = 4
    vocabulary: int = VOCABULARY

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        positions = self.param("positions", nn.initializers.normal(0.02), (CONTEXT, self.width))
        x = nn.Embed(self.vocabulary, self.width)(tokens) + positions
        causal = nn.make_causal_mask(tokens[:1], dtype=bool)
        for _ in range(self.layers):
            x += nn.MultiHeadDotProductAttention(self.heads)(nn.LayerNorm()(x), mask=causal)
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.vocabulary)(nn.LayerNorm()(x))
