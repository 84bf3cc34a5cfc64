"""A matrix multiply; and when run, the same as tune_gpu.lua with triton.autotune."""

import triton
import triton.language as tl

SIZE, CALLS = 2048, 1000


@triton.jit  # type: ignore[untyped-decorator]
def matmul(a, b, c, n, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):  # type: ignore
    i = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    j = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros([BM, BN], tl.float32)
    for first in range(0, n, BK):
        k = first + tl.arange(0, BK)
        total = tl.dot(tl.load(a + i * n + k[None, :]), tl.load(b + k[:, None] * n + j), total)
    tl.store(c + i * n + j, total.to(tl.float16))


def main() -> None:
    import itertools
    import json
    import time

    import torch

    a, b, c = torch.rand(3, SIZE, SIZE, device="cuda", dtype=torch.float16) * 2 - 1
    sides = [16, 32, 64, 128]
    configs = [
        triton.Config({"BM": rows, "BN": columns, "BK": depth}, num_warps=warps)
        for rows, columns, depth, warps in itertools.product(sides, sides, [32, 64], [4, 8])
    ]
    tuned = triton.autotune(configs, key=["n"])(matmul)[
        lambda p: (SIZE // p["BM"], SIZE // p["BN"])
    ]

    def seconds_for(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            tuned(a, b, c, SIZE)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    print(json.dumps({"seconds": seconds_for(1), "call": seconds_for(CALLS) / CALLS}))


if __name__ == "__main__":
    main()
