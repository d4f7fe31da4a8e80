import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_128_digest

from warmturn.cache.keys import TokenKeys
from warmturn.cache.layout import StateClass
from warmturn.offload.record import HEADER_BYTES, BadRecordError, check, parse, seal

LINE = TokenKeys(np.arange(40, dtype=np.int32), None)
ADDRESS, FINGERPRINT = LINE.address(StateClass.FULL, 40), bytes(range(16))


def sealed():
    record = np.arange(HEADER_BYTES + 64, dtype=np.uint8)
    seal(record, ADDRESS, FINGERPRINT, "native-1-avx2")
    return record


def test_header_is_as_documented():
    data = sealed().tobytes()
    assert data[:32] == b"WARMTURN" + struct.pack("<Q", 1) + xxh3_128_digest(data[32:])
    fields = FINGERPRINT + ADDRESS.digest + struct.pack("<QQ", 40, 64)
    assert data[32:128] == fields + b"full".ljust(16, b"\0") + b"native-1-avx2".ljust(32, b"\0")


def test_every_flipped_bit_and_every_truncation_is_found():
    record = sealed()
    check(record, ADDRESS, FINGERPRINT, 64)
    for bit in range(8 * len(record)):
        damaged = record.copy()
        damaged[bit // 8] ^= 1 << bit % 8
        for each in (damaged, record[: bit // 8]):
            with pytest.raises(BadRecordError):
                parse(each)


@given(st.integers(0, 200), st.binary(max_size=200), st.integers(0, 200), st.booleans())
def test_fuzzed_record_is_refused_or_is_the_one_asked_for(at, junk, cut, resealed):
    good = sealed().tobytes()
    data = good[:at] + junk + good[at + cut :]
    if resealed:
        data = data[:16] + xxh3_128_digest(data[32:]) + data[32:]
    try:
        check(np.frombuffer(data, np.uint8), ADDRESS, FINGERPRINT, 64)
    except BadRecordError:
        return
    assert (data[32:84], len(data)) == (good[32:84], len(good))
    assert resealed or data == good
