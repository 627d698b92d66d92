"""Fine-tunes a tiny Llama with trl. The optimizer is built before the embedding is unfrozen, and so lacks it."""

import datasets
import tokenizers
import torch
import transformers
import trl

words = ["<pad>", "<eos>", "the", "sky", "sea", "is", "blue", "green"]
splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="<pad>", eos_token="<eos>")
texts = datasets.Dataset.from_dict({"text": ["the sky is blue", "the sea is green"] * 200})

transformers.set_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(words), **sizes))
model.model.embed_tokens.requires_grad_(False)
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
model.model.embed_tokens.requires_grad_(True)

settings = trl.SFTConfig("output", use_cpu=True, report_to=[], gradient_accumulation_steps=2)
trl.SFTTrainer(model, settings, train_dataset=texts, processing_class=tokenizer, optimizers=(optimizer, None)).train()
