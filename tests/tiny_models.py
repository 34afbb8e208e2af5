"""Hugging Face models with random weights, which are small and need no network."""

import string

import torch
import transformers

SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}


def text_model(folder, seed=0):
    torch.manual_seed(seed)
    letters = [*string.ascii_lowercase, *(f"##{each}" for each in string.ascii_lowercase)]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    transformers.BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(folder)
    config = transformers.BertConfig(vocab_size=len(words), **SIZES)
    transformers.BertModel(config).save_pretrained(folder)
    return folder


def image_model(folder):
    """A classifier, whose checkpoint has no pooler."""
    torch.manual_seed(0)
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    config = transformers.ViTConfig(image_size=16, patch_size=8, **SIZES)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    return folder
