"""The keywords that name a run's data and files, and say what it logs and when it stops."""

from dataclasses import replace

from pretrain_engine.config.table import conditions as c
from pretrain_engine.config.table.rows import Condition, nothing, run, training

_NAMED = Condition(
    "a tokenizer_type that reads it",
    lambda run: run.tokenizer_type != "NullTokenizer" and not c.VOCABULARY_FILE.holds(run),
)
_HAS_HELD_OUT_DATA = Condition(
    "validation data",
    lambda run: run.own_data or run.valid_data_path or run.split or (run.mock_data and run.eval_iters > 0),
)
_VALIDATES = Condition("an eval_iters other than 0", lambda run: run.eval_iters != 0, varies=True)
_LEAVES_STEPS_OUT = c.setting("on_spike", "skip", "rollback")


def _or_tasks(condition: Condition) -> Condition:
    return replace(condition, holds=lambda run: run.eval_tasks or condition.holds(run))


ROWS = {
    "tokenizer_type": training(),
    "tokenizer_model": training(when=_NAMED),
    "vocab_file": training(when=c.VOCABULARY_FILE),
    "merge_file": training(when=c.setting("tokenizer_type", "GPT2BPETokenizer")),
    "metadata_path": training(when=c.REAL_TOKENIZER),
    "special_tokens": training(when=c.REAL_TOKENIZER),
    "add_tokens": training(when=c.REAL_TOKENIZER),
    "chat_template": run(when=c.REAL_TOKENIZER),
    "trust_remote_code": run(when=c.REAL_TOKENIZER),
    "tiktoken_pattern": training(when=c.TIKTOKEN),
    "tiktoken_num_special_tokens": training(when=c.TIKTOKEN),
    "tokenizer_sentencepiece_legacy": training(when=c.SENTENCEPIECE),
    "tokenizer_sentencepiece_ignore_extra_whitespaces": training(when=(c.SENTENCEPIECE, c.OWN_DATA)),
    "tokenizer_hf_no_include_special_tokens": training(when=(c.REAL_TOKENIZER, c.OWN_DATA)),
    "tokenizer_hf_no_use_fast": nothing(True, instead="transformers 5 has one kind of tokenizer for each model"),
    "null_tokenizer_eod_id": training(7, when=c.NULL_TOKENIZER, beside={"eod_mask_loss": True}),
    "null_tokenizer_pad_id": training(when=(c.NULL_TOKENIZER, c.OWN_DATA)),
    "data_path": training(),
    "split": training(),
    "mock_data": training(),
    "dataloader_type": training("cyclic", when=c.OWN_DATA),
    "max_left_out": run(when=Condition("real data", lambda run: not run.mock_data)),
    "data_cache_path": run(),
    "valid_data_path": run(when=_VALIDATES),
    "test_data_path": run(when=_VALIDATES),
    "eval_interval": run(1, when=(_or_tasks(_HAS_HELD_OUT_DATA), _or_tasks(_VALIDATES))),
    "eval_tasks": run(),
    "eval_iters": run(0),
    # Logs
    "tensorboard_dir": run(),
    "log_interval": run(2),
    "log_throughput": run(False),
    "log_params_norm": run(True),
    "profile": run(True, beside={"train_iters": 12}),
    "profile_step_start": run(2, when=c.PROFILE),
    "profile_step_end": run(2, when=c.PROFILE),
    "profile_ranks": run([1], when=c.PROFILE, beside={"processes": 2}),
    "wandb_project": run(),
    "wandb_exp_name": run(when=c.WANDB),
    "wandb_entity": run(when=c.WANDB),
    "wandb_save_dir": run(when=c.WANDB),
    # Checkpoints
    "save": run("save"),
    "save_interval": run(1, when=c.SAVE),
    "save_interval_minutes": run(1e-6, when=c.SAVE),
    "async_save": run(when=c.SAVE),
    "keep_last": run(1, when=c.SAVE, beside={"save_interval": 1}),
    "keep_best": run(1, when=c.SAVE, beside={"save_interval": 1}),
    "no_save_optim": run(True, when=c.SAVE),
    "no_save_rng": run(True, when=c.SAVE),
    "load": training(),
    "pretrained_checkpoint": training(),
    "allow_data_change": run(when=c.A_CHECKPOINT),
    "allow_model_change": run(when=c.ANY_WEIGHTS),
    "no_load_optim": training(when=c.A_CHECKPOINT),
    "no_load_rng": training(when=c.A_CHECKPOINT),
    # Stopping
    "exit_interval": run(2),
    "exit_duration_in_mins": run(1e-6),
    "max_skipped_steps": run(),
    "spike_threshold": run(),
    "max_spike_steps": run(when=_LEAVES_STEPS_OUT),
    "watchdog_minutes": run(),
    "distributed_timeout_minutes": run(),
    "args_defaults": training({"rotary_base": 100}),
}
