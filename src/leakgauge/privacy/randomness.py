"""Secret randomness: AES-256 in counter mode, keyed by the operating system. It has no seed."""

import math
import secrets
from fractions import Fraction
from typing import NoReturn

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

_ZEROS = memoryview(bytes(1 << 20))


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
        return to_normals(torch.from_numpy(self.words(count).view(np.int64)).to(device))


def to_normals(words: torch.Tensor) -> torch.Tensor:
    """Random int64 words to float64 standard normals, by the inverse CDF; overwrites `words`."""
    # Odd multiples of 2^-53 are exact in float64, symmetric, and never ±1: the tails reach 8.29.
    odd = words.bitwise_right_shift_(10).bitwise_or_(1).double()
    return odd.mul_(2.0**-53).erfinv_().mul_(math.sqrt(2))
