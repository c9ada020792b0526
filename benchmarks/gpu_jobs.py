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
from leakgauge.training.memory import CUDA_CONTEXT, GIB


def _llama(width, inner, layers, heads, shared_heads, vocabulary, tied):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": shared_heads}
    return "llama", sizes | {"vocab_size": vocabulary, "tie_word_embeddings": tied}


ARCHITECTURES = {
    "tiny": _llama(32, 48, 2, 4, 2, tiny.VOCABULARY, True),
    "SmolLM2-135M": _llama(576, 1536, 30, 9, 3, 49152, True),
    "GPT-2 large": ("gpt2", {"n_embd": 1280, "n_layer": 36, "n_head": 20}),
    "Llama 3.2 1B": _llama(2048, 8192, 16, 32, 8, 128256, True),
    "Llama 3.1 8B": _llama(4096, 14336, 32, 32, 8, 128256, False),
    "wide": _llama(64, 64, 2, 4, 2, tiny.VOCABULARY, False),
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
        del model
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


def large_run(scratch, small):
    """A whole run in 4 bits on records of 512 tokens, as on a card of 24 GiB; and what `plan` expects."""
    model, texts = saved_model(scratch, "wide" if small else "Llama 3.1 8B"), clinical_records(6000, 0)
    records, card = [" ".join(texts[start : start + 30]) for start in range(0, 3000, 30)], 24
    options = {"model": model, "quantize": "4bit", "device_memory": card, "max_chunks": 1, "steps": 2}
    options |= {"batch_size": 24, "ladder": [8], "max_advantage": 1, "probes": 2, "canary_count": 100}
    options |= {"max_length": 16, "no_baseline": True} if small else {}
    logging.getLogger("leakgauge").setLevel(logging.ERROR)
    expected = leakgauge.plan(records, **options).memory[0]
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_per_process_memory_fraction((card * GIB - CUDA_CONTEXT) / torch.cuda.mem_get_info()[1])
    training = leakgauge.run(records, out=Path(scratch, "large"), **options).trials[-1].training
    return {
        "peak GiB": round((torch.cuda.max_memory_allocated() + CUDA_CONTEXT) / GIB, 1),
        "planned": str(expected),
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
    check = {"shapes": step.check.batch_shapes, "note": step.check.note} if hasattr(step, "check") else {}
    return {"tokens a second": speed, "GiB": round(torch.cuda.max_memory_allocated() / GIB, 1), **check}
