"""The kernels of a transformer's forward pass, other than products and norms. All work in float32."""

# Keys are cached in fp16 as [sequence][head][position // KEY_BLOCK][dimension][KEY_BLOCK], so that a
# vector holds one dimension of neighbouring positions. Values are [sequence][head][position][dimension],
# padded to whole vectors. A cache's capacity is a multiple of KEY_BLOCK.
KEY_BLOCK = 64

LEAST_UNDER_ROOT = 1e-6  # the magnitude below which the function "signed_root" is flat


def padded_size(size: int, unit: int = 16) -> int:
    return -(-size // unit) * unit
