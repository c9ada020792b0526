"""The jobs of `gpu_check.py`."""

import gc
import logging
import time
import warnings
from pathlib import Path

import numpy as np
import tiny
import torch
import trainers
import transformers

import leakgauge
from leakgauge.data.clinical import clinical_records
from leakgauge.models.encode import Example


def _llama(width, inner, layers, heads, shared_heads, vocabulary, tied):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": shared_heads}
    return "llama", sizes | {"vocab_size": vocabulary, "tie_word_embeddings": tied}


ARCHITECTURES = {
    "tiny": _llama(32, 48, 2, 4, 2, tiny.VOCABULARY, True),
    "SmolLM2-135M": _llama(576, 1536, 30, 9, 3, 49152, True),
    "GPT-2 large": ("gpt2", {"n_embd": 1280, "n_layer": 36, "n_head": 20}),
    "Llama 3.2 1B": _llama(2048, 8192, 16, 32, 8, 128256, True),
}


def cases(small):
    """The architecture, the adapters' rank, and the shortest and the longest record."""
    if small:
        return [("tiny", 2, 8, 16)]
    return [("GPT-2 large", None, 100, 100), ("Llama 3.2 1B", 8, 64, 512), ("Llama 3.2 1B", None, 64, 512)]


def saved_model(scratch, architecture):
    folder = Path(scratch, architecture)
    if not folder.exists():
        kind, sizes = ARCHITECTURES[architecture]
        config = transformers.AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=0, **sizes)
        with trainers.device():
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def whole_run(scratch, small):
    options = tiny.QUICK | {"canary_count": 100, "no_baseline": True} if small else {"tune": "full"}
    model = saved_model(scratch, "tiny" if small else "SmolLM2-135M")
    logging.getLogger("leakgauge").setLevel(logging.ERROR)
    records = clinical_records(1200 if small else 6000, 0)
    result = leakgauge.run(records, model=model, out=Path(scratch, "run"), max_advantage=0.5, **options)
    if result.verdict != "pass" or leakgauge.verify(result.release).verdict != "pass":
        raise RuntimeError(str(result))
    training = result.trials[-1].training
    return {
        "verdict": result.verdict,
        "epsilon": result.guarantee.epsilon,
        "self-check": str(training.self_check),
        "tokens a second": round(training.tokens_per_second),
    }


def speeds(scratch, architecture, rank, shortest, longest):
    """Tokens a second over whole steps, in bf16, and the peak of the device's memory."""
    warnings.simplefilter("ignore")
    model, generator = saved_model(scratch, architecture), np.random.default_rng(0)
    lengths = generator.integers(
        shortest, longest + 1, (3, 8 if architecture == "tiny" else 60_000 // longest)
    )
    batches = [
        [Example(generator.integers(0, 600, n + 1, np.int32), np.arange(n + 1) > 0) for n in batch]
        for batch in lengths
    ]
    result = {"model": architecture, "rank": rank, "lengths": f"{shortest} to {longest}"}
    for contender in (trainers.leakgauge, trainers.ordinary, trainers.opacus_ghost, trainers.opacus_hooks):
        try:
            result[contender.__name__] = _timed(contender(model, rank, True), batches)
        except Exception as error:  # a peer may be missing, refuse the model or run out of memory
            if contender is trainers.leakgauge:
                raise
            result[contender.__name__] = repr(error)[:80]
        gc.collect()
        torch.cuda.empty_cache()
    return result


def _timed(step, batches):
    step(batches[0][: len(batches[0]) // 2])
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    for batch in batches[1:]:
        step(batch)
    float(torch.zeros(1, device=trainers.device()))  # waits for a GPU
    tokens = sum(len(example.inputs) for batch in batches[1:] for example in batch)
    speed = round(tokens / (time.perf_counter() - started))
    return {"tokens a second": speed, "GiB": round(torch.cuda.max_memory_allocated() / 2**30, 1)}
