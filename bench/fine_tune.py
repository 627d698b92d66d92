"""Fine-tunes DistilGPT-2 with the Trainer: for each line that it reads, it makes a step and prints its seconds."""

import os
import sys
import time

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)


class TakingTurns(TrainerCallback):
    started = 0.0

    def on_step_end(self, *_: object, **__: object) -> None:
        if self.started:
            print(time.perf_counter() - self.started, file=answers, flush=True)
        if not sys.stdin.readline():
            os._exit(0)
        self.started = time.perf_counter()


torch.manual_seed(0)
texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(50_000, (4000, 64))]
arguments = TrainingArguments("out", per_device_train_batch_size=2, use_cpu=True, save_strategy="no", report_to=[])
arguments.disable_tqdm = True
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
Trainer(model, arguments, train_dataset=texts, callbacks=[TakingTurns()]).train()
