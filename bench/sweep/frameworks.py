"""Training loops that belong to a library. Each trains for three steps and returns its model."""

import os

import accelerate
import lightning
import peft
import torch
import transformers as hf
import zoo
from transformers import Trainer

STEPS = 3


def language_model():
    return zoo.ARCHITECTURES["transformers/llama"]()[0]


def samples():
    return [{name: rows[0] for name, rows in zoo.text_batch().items()} for _ in range(8 * STEPS)]


def trainer_with_lora(reentrant):
    model = peft.get_peft_model(language_model(), peft.LoraConfig(task_type="CAUSAL_LM", r=2))
    arguments = hf.TrainingArguments(
        "trainer-output",
        max_steps=STEPS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": reentrant},
        ddp_find_unused_parameters=False,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    Trainer(model, arguments, train_dataset=samples()).train()
    return model


def accelerated():
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
    model = language_model()
    loader = torch.utils.data.DataLoader(samples(), batch_size=2)
    wrapped, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    for batch in loader:
        with accelerator.accumulate(wrapped):
            accelerator.backward(wrapped(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
    return model


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = language_model()

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("validation", self.model(**batch).loss, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def lit():
    model = Lit()
    loader = torch.utils.data.DataLoader(samples(), batch_size=2)
    lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        strategy="ddp",
        max_steps=STEPS,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(model, loader, loader)
    return model


FRAMEWORKS = {
    "Trainer/lora-reentrant": lambda: trainer_with_lora(True),
    "Trainer/lora-non-reentrant": lambda: trainer_with_lora(False),
    "Accelerate/bf16": accelerated,
    "Lightning/ddp": lit,
}
