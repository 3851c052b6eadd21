"""Move a model's weights through every device and back, and predict the memory beforehand."""

import numpy as np

import storage_core as sc

random = np.random.default_rng(0)
shapes = {"embedding": (8000, 384), "attention": (384, 1152), "bias": (1152,)}
weights = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
originals = [sc.asstorage(array) for array in weights.values()]  # shared with NumPy, not copied

# The meta device counts memory and uses none.
plan = [original.to("meta", "bfloat16") for original in originals]
print(f"meta predicts {sc.memory_stats('meta').allocated_bytes:,} bytes as bfloat16")

travellers = originals
for device in sc.devices():
    travellers = [storage.to(device, copy=True) for storage in travellers]
    before = sc.memory_stats(device).allocated_bytes
    halves = [storage.to(dtype="bfloat16") for storage in travellers]
    print(f"{device} holds {sc.memory_stats(device).allocated_bytes - before:,} bytes as bfloat16")
    del halves  # the blocks go back to the device's pool

for storage, array in zip(travellers, weights.values(), strict=True):
    assert storage.cpu().tobytes() == array.tobytes()
print("The weights came back bit for bit.")
