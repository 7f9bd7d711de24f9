"""The sizes of the formats that files can hold. The core says which ones it can multiply."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class StoredFormat:
    name: str
    block_weights: int
    block_bytes: int


SAFETENSORS_FORMATS = {
    name: StoredFormat(name, 1, size)
    for size, names in {
        1: ("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"),
        2: ("U16", "I16", "F16", "BF16"),
        4: ("U32", "I32", "F32"),
        8: ("U64", "I64", "F64"),
    }.items()
    for name in names
}

GGUF_FORMATS = {
    0: StoredFormat("F32", 1, 4),
    1: StoredFormat("F16", 1, 2),
    2: StoredFormat("Q4_0", 32, 18),
    3: StoredFormat("Q4_1", 32, 20),
    6: StoredFormat("Q5_0", 32, 22),
    7: StoredFormat("Q5_1", 32, 24),
    8: StoredFormat("Q8_0", 32, 34),
    10: StoredFormat("Q2_K", 256, 84),
    11: StoredFormat("Q3_K", 256, 110),
    12: StoredFormat("Q4_K", 256, 144),
    13: StoredFormat("Q5_K", 256, 176),
    14: StoredFormat("Q6_K", 256, 210),
    15: StoredFormat("Q8_K", 256, 292),
    16: StoredFormat("IQ2_XXS", 256, 66),
    17: StoredFormat("IQ2_XS", 256, 74),
    18: StoredFormat("IQ3_XXS", 256, 98),
    19: StoredFormat("IQ1_S", 256, 50),
    20: StoredFormat("IQ4_NL", 32, 18),
    21: StoredFormat("IQ3_S", 256, 110),
    22: StoredFormat("IQ2_S", 256, 82),
    23: StoredFormat("IQ4_XS", 256, 136),
    24: StoredFormat("I8", 1, 1),
    25: StoredFormat("I16", 1, 2),
    26: StoredFormat("I32", 1, 4),
    27: StoredFormat("I64", 1, 8),
    28: StoredFormat("F64", 1, 8),
    29: StoredFormat("IQ1_M", 256, 56),
    30: StoredFormat("BF16", 1, 2),
    34: StoredFormat("TQ1_0", 256, 54),
    35: StoredFormat("TQ2_0", 256, 66),
    39: StoredFormat("MXFP4", 32, 17),
    40: StoredFormat("NVFP4", 64, 36),
    41: StoredFormat("Q1_0", 128, 18),
    42: StoredFormat("Q2_0", 64, 18),
}
