"""Secret randomness: AES-256 in counter mode, or ChaCha20 on a GPU. The operating system gives the keys."""

import math
import secrets
from fractions import Fraction
from functools import cache
from typing import NoReturn

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

_ZEROS = memoryview(bytes(1 << 20))
_WORDS_A_KEY = 1 << 28  # the kernel counts its places in 32 bits


class SecretStream:
    def __init__(self) -> None:
        cipher = Cipher(algorithms.AES(secrets.token_bytes(32)), modes.CTR(bytes(16)))
        self._cipher = cipher.encryptor()

    def __reduce__(self) -> NoReturn:
        raise TypeError("secret random state must not be copied or stored")

    def words(self, count: int) -> NDArray[np.uint64]:
        words = np.empty(count + 2, np.uint64)  # the cipher asks for one spare block
        raw = words.data.cast("B")
        for start in range(0, 8 * count, len(_ZEROS)):
            self._cipher.update_into(_ZEROS[: 8 * count - start], raw[start:])
        return words[:count]

    def coins(self, count: int, rate: float) -> NDArray[np.bool_]:
        """Independent coins whose probability is `rate`, rounded down to a multiple of 2^-64."""
        if rate >= 1:
            return np.ones(count, np.bool_)
        return self.words(count) < np.uint64(math.floor(Fraction(rate) * 2**64))

    def normals(self, count: int, device: torch.device | str = "cpu") -> torch.Tensor:
        if (device := torch.device(device)).type == "cuda" and has_cipher(device):
            return to_normals(device_words(count, device))
        return to_normals(torch.from_numpy(self.words(count).view(np.int64)).to(device))


def device_words(count: int, device: torch.device) -> torch.Tensor:
    """Random int64 words, under a key of their own."""
    from leakgauge.privacy import chacha

    parts = (min(_WORDS_A_KEY, count - start) for start in range(0, count or 1, _WORDS_A_KEY))
    words = [chacha.keystream(secrets.token_bytes(32), bytes(12), 0, size // 8 + 1, device) for size in parts]
    return (words[0] if len(words) == 1 else torch.cat(words, 1)).view(-1).view(torch.int64)[:count]


@cache
def has_cipher(device: torch.device) -> bool:
    """Whether the kernel runs here, and gives the stream that the library does. If not, the host makes it."""
    key, blocks = bytes(range(32)), 300
    try:
        from leakgauge.privacy import chacha

        words = chacha.keystream(key, bytes(12), 0, blocks, device).T.cpu().numpy().tobytes()
    except Exception:  # Triton may be missing, or lack a compiler
        return False
    return words == Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor().update(bytes(64 * blocks))


def to_normals(words: torch.Tensor) -> torch.Tensor:
    """Random int64 words to float64 standard normals, by the inverse CDF; overwrites `words`."""
    # Odd multiples of 2^-53 are exact in float64, symmetric, and never ±1: the tails reach 8.29.
    odd = words.bitwise_right_shift_(10).bitwise_or_(1).double()
    return odd.mul_(2.0**-53).erfinv_().mul_(math.sqrt(2))
