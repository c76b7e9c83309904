"""The shape of this processor's registers. Numba's NUMBA_CPU_NAME and NUMBA_CPU_FEATURES select another."""

import platform

from numba.core import codegen, config

FEATURES: str = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_ENABLED = {feature[1:] for feature in FEATURES.split(",") if feature.startswith("+")}

IS_ARM = platform.machine() == "aarch64"
CONVERTS_FLOAT16 = IS_ARM or "f16c" in _ENABLED
MULTIPLIES_BFLOAT16 = {"avx512f", "avx512bf16"} <= _ENABLED

# LANES is the number of float32 values in a vector register.
if "avx512f" in _ENABLED:
    LANES = 16
elif "avx2" in _ENABLED:
    LANES = 8
else:
    LANES = 4

# A tile of outputs is TILE_ROWS × PANEL, held in vector registers. Taller tiles run out of address registers.
PANEL = 2 * LANES
TILE_ROWS = 8 if IS_ARM or LANES == 16 else 6
# With only 16 vector registers, LLVM keeps one sum of a full tile of gathered rows in memory.
GATHERED_TILE_ROWS = 8 if IS_ARM or LANES == 16 else 5
