"""Fine-tune MiniLM as a classifier, and save the whole run in the background as it goes.

Kill it at any moment and start it again: it ends with the same weights, bit for bit.
Needs torch, transformers and the `hub` extra. The first run downloads 90 MB.

    python torch_resume.py run.safetensors
"""

import hashlib
import os
import random
import sys

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

import storage_core.torch as sct

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SUBJECTS = ["The film", "This book", "Our hotel", "The soup"]
VERDICTS = [["dull", "awful", "a mess"], ["lovely", "superb", "a joy"]]
STEPS, SAVE_EVERY = 9, 3


def main(path):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(MODEL))
    model.bert.embeddings.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    if os.path.exists(path):
        state = sct.load(path)
        for name, part in parts.items():
            part.load_state_dict(state[name])
        random.setstate(state["random"]["python"])
        np.random.set_state(state["random"]["numpy"])
        torch.set_rng_state(state["random"]["torch"])
    else:
        sct.load_model(model.bert, f"hf://{MODEL}", rename={"embeddings.position_ids": None})

    saving = None
    for step in range(scheduler.last_epoch + 1, STEPS + 1):
        labels = np.random.randint(2, size=4)
        texts = [f"{random.choice(SUBJECTS)} is {random.choice(VERDICTS[i])}." for i in labels]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        loss = model(**batch, labels=torch.from_numpy(labels)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

        if step % SAVE_EVERY == 0:
            if saving is not None:
                saving.result()  # This raises if the last save failed.
            state = {name: part.state_dict() for name, part in parts.items()}
            state["random"] = {
                "python": random.getstate(),
                "numpy": np.random.get_state(),
                "torch": torch.get_rng_state(),
            }
            saving = sct.save(path, state, background=True)
        print(f"step {step}: loss {loss.item()}", flush=True)

    if saving is not None:
        saving.result()
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    print("weights", hashlib.sha256(weights.numpy()).hexdigest())


if __name__ == "__main__":
    main(sys.argv[1])
