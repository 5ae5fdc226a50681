"""Counting the blocks in a baseline JPEG's Huffman-coded scan."""

import triton.language as tl

from gpu.kernels.jit.common import jit


@jit
def _write_lookup(table: tl.tensor, lookup: tl.tensor, IS_AC: tl.constexpr, ENTRIES: tl.constexpr) -> None:
    """Expands a Huffman table. An entry stands for 11 bits, or for all 16 near the top, where long codes lie.

    Its low 5 bits are the symbol's length with its value. The next 9 are the coefficients that it advances
    by: 128 at the end of a block, and 256 if it is invalid. Bit 14 marks a run of zeros that a value must
    follow.
    """
    index = tl.arange(0, ENTRIES)
    code = tl.minimum(index << 5, index + (65536 - ENTRIES))
    length, place, first_code, first_place = 0 * index, 0 * index, 0, 0
    for bits in tl.static_range(1, 17):
        count = tl.load(table + bits - 1).to(tl.int32)
        rank = (code - first_code) >> (16 - bits)
        is_here = (rank >= 0) & (rank < count)
        length, place = tl.where(is_here, bits, length), tl.where(is_here, first_place + rank, place)
        first_code, first_place = first_code + (count << (16 - bits)), first_place + count
    symbol = tl.load(table + 16 + place).to(tl.int32)
    is_valid = (length > 0) & ((length <= 11) | (code == index + (65536 - ENTRIES)))
    if IS_AC:
        size, is_run = symbol & 15, symbol == 0xF0
        is_valid &= (size <= 10) & ((size > 0) | (symbol == 0) | is_run)
        advance = tl.where(symbol == 0, 128, (symbol >> 4) + 1) | tl.where(is_run, 512, 0)
    else:
        size, advance = symbol, 1
        is_valid &= size <= 11
    tl.store(
        lookup + index, tl.where(is_valid, (length + size) | (advance << 5), 1 | (256 << 5)).to(tl.int16)
    )


@jit
def _unstuff(scan: tl.tensor, nbytes: tl.tensor, target: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Copies the scan into big-endian words, without the zero after each 0xFF. Returns the bytes left."""
    kept = 0
    for first in range(0, nbytes, BLOCK):
        at = first + tl.arange(0, BLOCK)
        is_kept = tl.load(scan + at - 1, at < nbytes, 255) != 255
        place = kept + tl.cumsum(is_kept.to(tl.int32), 0) - 1
        tl.store(target + (place ^ 3), tl.load(scan + at, is_kept), is_kept)
        kept += tl.sum(is_kept.to(tl.int32), 0)
    return kept


@jit
def count_blocks(
    buffer: tl.tensor, table: tl.tensor, counts: tl.tensor,
    FIELDS: tl.constexpr, ENTRIES: tl.constexpr, LANES: tl.constexpr, MAX_SYMBOLS: tl.constexpr,
) -> None:  # fmt: skip
    """Stores how many whole blocks each program's scan has, or -1 if it has an invalid code.

    Each lane decodes one segment of the bits from a guessed state, and again whenever the lane before it ends
    in another. Huffman decoding soon falls into step, so few repeat often. It also gives -1 if they have not
    settled within MAX_SYMBOLS each.
    """
    fields = table + tl.program_id(0) * FIELDS
    file, scratch = buffer + tl.load(fields), buffer + tl.load(fields + 1)
    start, mcu_blocks, selectors = tl.load(fields + 2), tl.load(fields + 5), tl.load(fields + 6)
    lookups, data = scratch.to(tl.pointer_type(tl.int16)), scratch + 8 * ENTRIES
    for each in tl.static_range(4):
        _write_lookup(file + tl.load(fields + 7 + each), lookups + each * ENTRIES, each >= 2, ENTRIES)
    nbytes = _unstuff(file + start, tl.load(fields + 3) - start, data, 16 * LANES)
    tl.debug_barrier()
    # The last byte is padded with ones, and no code is all ones.
    last, end = tl.load(data + ((nbytes - 1) ^ 3)).to(tl.int32), 8 * nbytes
    for bits in tl.static_range(1, 8):
        end -= ((last + 1) % (1 << bits) == 0).to(tl.int32)

    words, lane = data.to(tl.pointer_type(tl.uint32)), tl.arange(0, LANES)
    segment = tl.maximum(tl.cdiv(end, LANES), 64)
    low = tl.minimum(lane * segment, end)
    high = tl.minimum(low + segment, end)
    # A state is the bits that a symbol overran its segment by, the coefficient, and the block of the MCU.
    begun, position, coefficient, block, blocks = 0 * lane, low, 0 * lane, 0 * lane, 0 * lane
    is_invalid, symbols, is_busy = lane < 0, 0, end > 0
    while is_busy & (symbols < MAX_SYMBOLS):
        word, following = tl.load(words + (position >> 5)), tl.load(words + (position >> 5) + 1)
        for _ in tl.static_range(16):
            is_active, shift = position < high, (position & 31).to(tl.uint32)
            code = (((word << shift) | ((following >> 1) >> (31 - shift))) >> 16).to(tl.int32)
            slot = (selectors >> (4 * block + tl.where(coefficient > 0, 2, 0))) & 3
            index = slot * ENTRIES + tl.maximum(code >> 5, code - (65536 - ENTRIES))
            entry = tl.load(lookups + index, is_active, 0).to(tl.int32)
            crosses = (position & 31) + (entry & 31) > 31
            position += entry & 31
            word = tl.where(crosses, following, word)
            following = tl.load(words + (position >> 5) + 1, crosses, following)
            coefficient += (entry >> 5) & 511
            is_invalid |= (coefficient + (entry >> 14) > 64) & (coefficient >> 6 != 2)
            ends = coefficient >= 64
            blocks += (ends & (position <= 8 * nbytes)).to(tl.int32)
            block = tl.where(ends, tl.where(block + 1 == mcu_blocks, 0, block + 1), block)
            coefficient = tl.where(ends, 0, coefficient)
        ended = tl.where(position < high, -1, (position - high) | (coefficient << 5) | (block << 11))
        handed = tl.gather(ended, tl.maximum(lane - 1, 0), 0)
        repeats = (lane > 0) & (low < end) & (handed >= 0) & (handed != begun)
        begun = tl.where(repeats, handed, begun)
        position = tl.where(repeats, low + (handed & 31), position)
        coefficient = tl.where(repeats, (handed >> 5) & 63, coefficient)
        block, blocks = tl.where(repeats, handed >> 11, block), tl.where(repeats, 0, blocks)
        is_invalid &= ~repeats
        symbols, is_busy = symbols + 16, tl.max((position < high).to(tl.int32), 0) > 0
    has_failed = is_busy | (tl.max(is_invalid.to(tl.int32), 0) > 0)
    tl.store(counts + tl.program_id(0), tl.where(has_failed, -1, tl.sum(blocks, 0)))
