"""A usual Trainer script for a classifier, made private by PrivateTrainer and its release().

    python examples/classifier.py DATA.jsonl [MODEL]

Each record has a text, a label, and the user whose it is.
"""

import sys

from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainingArguments

from leakgauge import PrivateTrainer

name = sys.argv[2] if len(sys.argv) > 2 else "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = AutoTokenizer.from_pretrained(name)
data = Dataset.from_json(sys.argv[1], keep_in_memory=True).class_encode_column("label")
data = data.map(lambda rows: tokenizer(rows["text"], truncation=True), batched=True)
# The labels' names are published with the model. If one could be a secret, list the public ones here.
labels = dict(enumerate(data.features["label"].names))
model = AutoModelForSequenceClassification.from_pretrained(name, id2label=labels)

# Private training wants large batches.
args = TrainingArguments("classifier", per_device_train_batch_size=256, learning_rate=2e-4, logging_steps=2)
trainer = PrivateTrainer(model, args, train_dataset=data, processing_class=tokenizer, epsilon=8, user="user")
trainer.train()
result = trainer.release()  # the attacks, the report and, on a pass, the folder to share
print(result)
