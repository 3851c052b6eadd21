"""A large transpose on the host, against the plain copy that bounds it."""

import storage_core as sc
from benchmarks.operands import weights

SIDE = 8192


def run(report):
    report.section("A transpose against a copy on cpu")
    source = weights(4 * SIDE * SIDE).storage
    transposed = sc.Tensor(source, (SIDE, SIDE)).permute(1, 0)
    peers = {"our clone": source.clone}
    report.compare(f"transpose of {SIDE}x{SIDE} float32", transposed.contiguous, peers, target=0.65)
