"""Hugging Face's Trainer on a tiny GPT-2. It knows nothing of Regroup, downloads nothing, and runs under torchrun too.

regroup --nproc-per-node 2 --max-restarts 3 examples/hf_trainer.py --out /tmp/trainer --crash-at 25,55
"""

import argparse
import os
import signal
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

os.environ["TOKENIZERS_PARALLELISM"] = "false"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", default="trainer-output", help="folder for the checkpoints")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--step-time", type=float, default=0.0, help="seconds to add to each step")
    parser.add_argument("--crash-at", default="", help="for each attempt, the step at which a rank crashes: 25,55")
    parser.add_argument("--save-on-sigterm", action="store_true", help="turn on Trainer's enable_jit_checkpoint")
    parser.add_argument("--weights", type=Path, help="a file for the final weights, as text")
    return parser.parse_args()


class Counting(torch.utils.data.Dataset):
    """Runs of consecutive tokens."""

    def __len__(self) -> int:
        return 4096

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        tokens = torch.arange(index, index + 16) % 64
        return {"input_ids": tokens, "labels": tokens}


class Faults(TrainerCallback):
    """The last rank raises in the first attempt, is killed in the second, and so on."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options

    def on_step_end(self, args: TrainingArguments, state: object, control: object, **_: object) -> None:
        time.sleep(self.options.step_time)
        attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
        due = self.options.crash_at.split(",")[attempt : attempt + 1] == [str(state.global_step)]
        if due and args.process_index == args.world_size - 1:
            if attempt % 2 == 0:
                raise ValueError(f"bad batch at step {state.global_step}")
            os.kill(os.getpid(), signal.SIGKILL)


def main() -> None:
    options = parse_arguments()
    on_cpu = not torch.cuda.is_available()
    if on_cpu:
        # Trainer resumes several CPU ranks with map_location="cpu:0", which torch.load does not know.
        torch.serialization.register_package(
            0, lambda _: None, lambda storage, where: storage if where.startswith("cpu") else None
        )
    args = TrainingArguments(
        output_dir=options.out,
        max_steps=options.steps,
        learning_rate=1e-3,
        logging_steps=10,
        save_steps=options.save_every,
        save_total_limit=2,
        enable_jit_checkpoint=options.save_on_sigterm,
        dataloader_num_workers=2,
        use_cpu=on_cpu,
        ddp_backend="gloo" if on_cpu else "nccl",
        ddp_find_unused_parameters=False,
        report_to="none",
    )
    set_seed(0)
    config = GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    model = AutoModelForCausalLM.from_config(config)
    trainer = Trainer(model=model, args=args, train_dataset=Counting(), callbacks=[Faults(options)])
    trainer.train(resume_from_checkpoint=get_last_checkpoint(options.out) if os.path.isdir(options.out) else None)
    if trainer.is_world_process_zero():
        print(f"ended at step {trainer.state.global_step}")
        if options.weights:
            options.weights.write_text(str([parameter.tolist() for parameter in model.parameters()]))


if __name__ == "__main__":
    main()
