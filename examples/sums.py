"""Writes generated data on which DPO and GRPO learn within a few steps.

    python examples/sums.py > sums.jsonl

Each row asks for a sum. It has the `answer` for a reward, and a short `chosen` answer beside a
wordy `rejected` one.
"""

import itertools
import json

for a, b in itertools.product(range(2, 22), repeat=2):
    row = {"system": "Answer.", "prompt": f"What is {a} + {b}?", "answer": a + b}
    wordy = f"The sum of {a} and {b} is {a + b}."
    print(json.dumps(row | {"chosen": f"{a + b}", "rejected": wordy}))
