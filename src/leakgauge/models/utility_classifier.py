"""A pretrained encoder tuned as a classifier, with the settings of The Canary's Echo."""

from collections.abc import Sequence

import numpy as np
import torch
import transformers

from leakgauge import progress
from leakgauge.data.labelled import Labelled
from leakgauge.models.embed import load_encoder, padded, tokenized

_BATCH, _TOKENS, _RATE, _DECAY = 64, 128, 3e-5, 0.01


def tuned_classifier(
    name: str, device: torch.device, train: Sequence[Labelled], test: Sequence[str]
) -> list[str]:
    """The labels that it gives the test texts after one epoch."""
    labels, targets = np.unique([record.label for record in train], return_inverse=True)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        kind = transformers.AutoModelForSequenceClassification
        encoder = load_encoder(name, device, kind, num_labels=len(labels), ignore_mismatched_sizes=True)
        model, rows = encoder.model.train(), tokenized(encoder, [record.text for record in train], _TOKENS)
        optimizer = torch.optim.AdamW(model.parameters(), _RATE, weight_decay=_DECAY, fused=True)
        with progress.bar("tuning the classifier", len(rows), "record") as bar:
            for batch in torch.randperm(len(rows)).split(_BATCH):
                logits = model(**padded(model, [rows[index] for index in batch])).logits
                torch.nn.functional.cross_entropy(
                    logits, torch.from_numpy(targets)[batch].to(device)
                ).backward()
                optimizer.step()
                optimizer.zero_grad()
                bar.update(len(batch))
    rows = tokenized(encoder, test, _TOKENS)
    with torch.inference_mode():
        batches = (padded(model, rows[start : start + _BATCH]) for start in range(0, len(rows), _BATCH))
        return [str(labels[i]) for batch in batches for i in model.eval()(**batch).logits.argmax(1).tolist()]
