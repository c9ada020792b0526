"""A usual TRL script for a LoRA adapter, made private by PrivateSFTTrainer and its release().

    python examples/sft.py DATA.jsonl [MODEL]

Each record has a text, or messages, and the user whose it is.
"""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig

from leakgauge import PrivateSFTTrainer

# Private training wants large batches and a high rate.
args = SFTConfig(
    "sft",
    per_device_train_batch_size=256,
    learning_rate=5e-3,
    logging_steps=2,
    bf16=torch.cuda.is_available(),
)
trainer = PrivateSFTTrainer(
    sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M",
    args,
    train_dataset=Dataset.from_json(sys.argv[1], keep_in_memory=True),
    peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    epsilon=8,
    user="user",
)
trainer.train()
result = trainer.release()  # the attacks, the report and, on a pass, the folder to share
print(result)
