"""transformers' training arguments. Each one works, or is refused by name."""

import copy
from dataclasses import fields
from fnmatch import fnmatch
from typing import Any

from leakgauge.errors import UsageError
from leakgauge.session.folder import Key

# They shape the weights, so another value is another run.
_UPDATE = ["optim", "optim_args", "adam_*", "weight_decay", "lr_scheduler_*", "warmup_*"]
_WORKING = [
    *_UPDATE,
    *[
        "output_dir",
        "per_device_*_batch_size",
        "gradient_accumulation_steps",
        "num_train_epochs",
        "max_steps",
    ],
    *["learning_rate", "max_grad_norm", "bf16", "tf32", "use_cpu", "seed", "full_determinism", "use_cache"],
    *["log*", "report_to", "run_name", "project", "trackio_*", "disable_tqdm", "skip_memory_metrics", "do_*"],
    *["eval_*", "prediction_loss_only", "include_for_metrics", "batch_eval_metrics", "label_names"],
    *["save_*", "resume_from_checkpoint", "restore_callback_states_from_checkpoint", "remove_unused_columns"],
    # These tune memory or the loading of batches, which is done for them.
    *[
        "*_checkpointing*",
        "dataloader_*",
        "ignore_data_skip",
        "accelerator_config",
        "torch_empty_cache_steps",
    ],
    # TRL's, which act on each record alone.
    *["model_init_kwargs", "chat_template_path", "dataset_*", "eos_token", "pad_*", "max_length"],
    *["truncation_mode", "shuffle_dataset", "completion_only_loss", "assistant_only_loss"],
]
_BY_METRIC = "exact figures would then choose the model, and the guarantee does not cover that"
_COINS = "secret coins draw each batch, or the guarantee would not hold"
_MIXES = "it joins several records into one, so that they could not be protected apart"
_REASONS = {
    **dict.fromkeys(["load_best_model_at_end", "metric_for_best_model", "greater_is_better"], _BY_METRIC),
    **dict.fromkeys(["data_seed", "train_sampling_strategy", "auto_find_batch_size"], _COINS),
    **dict.fromkeys(["packing", "padding_free"], _MIXES),
    "router_aux_loss_coef": "a balancing loss lets the records of a batch affect each other",
    "push_to_hub": "checkpoints are not tested and may not be shared; share what release() writes",
    "include_num_input_tokens_seen": "it would tell callbacks the lengths of private records",
    "fp16": "its loss scaling does not go with clipping; use bf16",
}


def refuse(name: str, reason: str) -> UsageError:
    return UsageError(f"PrivateTrainer cannot use {name}: {reason}. Nothing was spent. Remove it")


def check(args: Any) -> None:
    for field in fields(args):
        value = getattr(args, field.name)
        if field.init and value and value != field.default and not _among(field.name, _WORKING):
            raise refuse(field.name, _REASONS.get(field.name, "private training does not support it"))
    if args.save_strategy == "best":
        raise refuse("save_strategy='best'", _BY_METRIC)
    if args.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
        raise refuse("this lr_scheduler_type", _BY_METRIC)
    if args.world_size > 1 or args.n_gpu > 1:
        raise refuse("more than one device", "only the command line runs on several, under torchrun")


def as_options(args: Any) -> dict[str, Any]:
    """The batch becomes an expected size, and `max_grad_norm` the bound on each unit's gradient."""
    length = {"steps": args.max_steps} if args.max_steps > 0 else {"epochs": args.num_train_epochs}
    return length | {
        "batch_size": args.per_device_train_batch_size * args.gradient_accumulation_steps,
        "learning_rate": args.learning_rate,
        "clip_norm": args.max_grad_norm or None,
        "precision": "bf16" if args.bf16 else "fp32",
        "device": "cuda" if args.device.type == "cuda" else "cpu",
        "seed": args.seed,
    }


def update_rule(args: Any) -> Key:
    own = {field.name: getattr(args, field.name) for field in fields(args) if _among(field.name, _UPDATE)}
    return {name: str(getattr(value, "value", value)) for name, value in own.items()}


def for_the_loop(args: Any) -> Any:
    """What is left for transformers to do, once a step's gradient is whole, clipped and noised."""
    own = copy.copy(args)
    own.gradient_accumulation_steps, own.max_grad_norm, own.ignore_data_skip = 1, 0, True
    own.bf16 = own.gradient_checkpointing = own.activation_checkpointing = False
    own.mixed_precision = "no"
    return own


def _among(name: str, patterns: list[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)
