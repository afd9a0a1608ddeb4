"""Trains in PyTorch: `finetune MODEL DTYPE DEVICE PAIRS.json STEPS`. It prints its accuracy.

It does what transformers' `Trainer` does with `group_by_length`, without that one's overhead.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

BATCH_SIZE, GROUPED_BATCHES, RATE = 16, 50, 3e-5


def main(name: str, dtype: str, device: str, path: str, steps: str) -> None:
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).to(device)
    splits = json.loads(Path(path).read_text())
    names = sorted({label for _, label in splits[0]})
    train, dev = (
        [{**tokenizer(*texts), "labels": names.index(label)} for texts, label in split]
        for split in splits
    )

    def batches(rows: list[Any], size: int) -> list[Any]:
        rows = sorted(rows, key=lambda row: len(row["input_ids"]))
        return [rows[first : first + size] for first in range(0, len(rows), size)]

    def run(batch: list[Any]) -> Any:
        with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
            return model(**tokenizer.pad(batch, return_tensors="pt").to(device))

    groups = torch.randperm(len(train)).split(BATCH_SIZE * GROUPED_BATCHES)
    epoch = [batch for group in groups for batch in batches([train[i] for i in group], BATCH_SIZE)]
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, int(steps) // 16, int(steps))
    model.train()
    for index in torch.randperm(len(epoch))[: int(steps)]:
        run(epoch[index]).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        right = sum(
            guess == row["labels"]
            for batch in batches(dev, 32)
            for guess, row in zip(run(batch).logits.argmax(-1).tolist(), batch, strict=True)
        )
    torch.save([model.state_dict(), optimizer.state_dict()], Path(path).with_suffix(".pt"))
    print(100 * right / len(dev))


if __name__ == "__main__":
    main(*sys.argv[1:])
