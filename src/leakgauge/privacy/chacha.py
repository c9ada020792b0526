"""ChaCha20 (RFC 8439) as a Triton kernel, so that a GPU makes its own secret words."""

import torch
import triton
import triton.language as tl

_BLOCKS = 128  # that one program makes


def keystream(key: bytes, nonce: bytes, counter: int, blocks: int, device: torch.device) -> torch.Tensor:
    """[16, blocks] of int32: each column is one block of the stream."""
    start = bytearray(b"expand 32-byte k" + key + counter.to_bytes(4, "little") + nonce)
    words = torch.empty(16, blocks, dtype=torch.int32, device=device)
    state = torch.frombuffer(start, dtype=torch.int32).to(device)
    _blocks[(triton.cdiv(blocks, _BLOCKS),)](state, words, blocks, _BLOCKS)
    return words


@triton.jit
def _mixed(x, y, bits: tl.constexpr):
    return ((x ^ y) << bits) | ((x ^ y) >> (32 - bits))


@triton.jit
def _quarter_round(a, b, c, d):
    a += b
    d = _mixed(d, a, 16)
    c += d
    b = _mixed(b, c, 12)
    a += b
    d = _mixed(d, a, 8)
    c += d
    return a, _mixed(b, c, 7), c, d


@triton.jit
def _row(state, first: tl.constexpr, block):
    """Four words of each block's starting state. Word 12 counts the blocks."""
    a = tl.load(state + first + 0 * block).to(tl.uint32, bitcast=True)
    b = tl.load(state + first + 1 + 0 * block).to(tl.uint32, bitcast=True)
    c = tl.load(state + first + 2 + 0 * block).to(tl.uint32, bitcast=True)
    d = tl.load(state + first + 3 + 0 * block).to(tl.uint32, bitcast=True)
    if first == 12:
        a += block.to(tl.uint32)
    return a, b, c, d


@triton.jit
def _store_row(state, words, first: tl.constexpr, block, count, a, b, c, d):
    a0, b0, c0, d0 = _row(state, first, block)
    places, inside = words + first * count + block, block < count
    tl.store(places, (a + a0).to(tl.int32, bitcast=True), inside)
    tl.store(places + count, (b + b0).to(tl.int32, bitcast=True), inside)
    tl.store(places + 2 * count, (c + c0).to(tl.int32, bitcast=True), inside)
    tl.store(places + 3 * count, (d + d0).to(tl.int32, bitcast=True), inside)


@triton.jit(do_not_specialize=["count"])  # so the one kernel that was tested serves every count
def _blocks(state, words, count, size: tl.constexpr):
    block = tl.program_id(0) * size + tl.arange(0, size)
    a0, a1, a2, a3 = _row(state, 0, block)
    b0, b1, b2, b3 = _row(state, 4, block)
    c0, c1, c2, c3 = _row(state, 8, block)
    d0, d1, d2, d3 = _row(state, 12, block)
    for _ in range(10):
        a0, b0, c0, d0 = _quarter_round(a0, b0, c0, d0)
        a1, b1, c1, d1 = _quarter_round(a1, b1, c1, d1)
        a2, b2, c2, d2 = _quarter_round(a2, b2, c2, d2)
        a3, b3, c3, d3 = _quarter_round(a3, b3, c3, d3)
        a0, b1, c2, d3 = _quarter_round(a0, b1, c2, d3)
        a1, b2, c3, d0 = _quarter_round(a1, b2, c3, d0)
        a2, b3, c0, d1 = _quarter_round(a2, b3, c0, d1)
        a3, b0, c1, d2 = _quarter_round(a3, b0, c1, d2)
    _store_row(state, words, 0, block, count, a0, a1, a2, a3)
    _store_row(state, words, 4, block, count, b0, b1, b2, b3)
    _store_row(state, words, 8, block, count, c0, c1, c2, c3)
    _store_row(state, words, 12, block, count, d0, d1, d2, d3)
