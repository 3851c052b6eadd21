"""Random work on several streams, devices and threads gives what NumPy gives doing it in order."""

import random
from functools import partial

import numpy as np

import storage_core as sc
from storage_core.testing.threads import together

N = 512


def exercise(seed, devices, hold):
    dice = random.Random(seed)
    streams = [[sc.stream(device), sc.stream(device)] for device in devices]
    places = [{"device": device} for device in devices]
    places += [{"pinned_for": device} for device in [*devices, None]]

    def fresh():
        value = dice.randrange(100)
        return sc.full(N, value, **dice.choice(places)), np.full(N, value, "float32")

    pairs = [fresh() for _ in range(6)]
    for _ in range(200):
        slot, count = dice.randrange(len(pairs)), dice.randrange(1, N)
        (target, expected), (source, values) = pairs[slot], dice.choice(pairs)
        into, out_of = (
            slice(start, start + count) for start in dice.choices(range(N - count), k=2)
        )
        if dice.random() < 0.05:
            hold(dice.choice(dice.choice(streams))).open_soon()
        with dice.choice(streams[0]), dice.choice(streams[1]):
            match dice.choice(["copy"] * 4 + ["fill", "drop", "convert", "reverse", "read"]):
                case "copy":
                    target[into].copy_from(source[out_of], non_blocking=True)
                    expected[into] = values[out_of].copy()
                case "fill":
                    target[into].fill(count)
                    expected[into] = count
                case "drop":
                    pairs[slot] = fresh()
                case "convert":
                    half = source.to(dice.choice(devices), "float16", non_blocking=True)
                    pairs[slot] = half.to(dtype="float32"), values.copy()
                case "reverse":
                    backwards = sc.Tensor(source, (N,))[::-1].to(dice.choice(devices), copy=True)
                    pairs[slot] = backwards.storage, values[::-1].copy()
                case "read":
                    assert target.tolist() == expected.tolist()
    for storage, expected in pairs:
        assert storage.tolist() == expected.tolist()


def test_random_work_behind_random_gates_matches_numpy(device, peer, hold):
    together(*(partial(exercise, seed, [device, peer], hold) for seed in range(4)))
