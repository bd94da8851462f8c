"""Tiny real models with random weights, saved as their libraries save them."""

import numpy as np
import torch

from ray_ood.data.manifest import Description, Inputs
from ray_ood.data.writer import Rows, Source, write_dataset
from ray_ood.io.storage import Folder

LAYERS = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
WORDS = ["<pad>", "<unk>", "<s>", "</s>", "the", "good", "bad", "film", ".", "!", "query", ":"]
TEXT = LAYERS | {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
IMAGE = LAYERS | {"image_size": 32, "patch_size": 16}


def save(folder, model, *readers):
    """Every weight is made random, so that no bias or normalisation can be left out unnoticed."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weights in model.parameters():
            weights += 0.2 * torch.randn(weights.shape, generator=generator)
    for part in (model, *readers):
        part.save_pretrained(folder)
    return str(folder)


def tokenizer(single="<s> $A </s>", pair="<s> $A </s> $B </s>", **options):
    import tokenizers
    import transformers

    codes = {word: code for code, word in enumerate(WORDS)}
    plain = tokenizers.Tokenizer(tokenizers.models.WordLevel(codes, unk_token="<unk>"))
    plain.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    plain.post_processor = tokenizers.processors.TemplateProcessing(
        single=single, pair=pair, special_tokens=[("<s>", 2), ("</s>", 3)]
    )
    options = {"eos_token": "</s>", "model_input_names": ["input_ids", "attention_mask"]} | options
    return transformers.PreTrainedTokenizerFast(tokenizer_object=plain, **options)


def make_encoder(folder, kind="bert", **settings):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **TEXT | settings)
    reader = tokenizer(cls_token="<s>", sep_token="</s>", pad_token="<pad>")
    torch.manual_seed(0)
    return save(folder, transformers.AutoModel.from_config(config), reader)


def make_decoder(folder):
    """Like GPT-2's, its tokenizer has no padding, and puts nothing between two texts."""
    import transformers

    config = transformers.GPT2Config(
        vocab_size=len(WORDS), n_embd=16, n_layer=1, n_head=2, bos_token_id=2, eos_token_id=3
    )
    names = ["input_ids", "token_type_ids", "attention_mask"]
    reader = tokenizer("$A", "$A $B:1", padding_side="left", model_input_names=names)
    torch.manual_seed(0)
    return save(folder, transformers.GPT2Model(config), reader)


def make_pixels(folder, rows=8):
    """A dataset of random colour images of 16 by 16 pixels."""
    inputs = Inputs(kind="pixels", views={"pixels": (3, 16, 16)})
    description = Description(name="noise", inputs=inputs, classes=["no", "yes"])
    pixels = {"pixels": np.random.default_rng(0).integers(256, size=(rows, 3, 16, 16))}
    names, label = [str(row) for row in range(rows)], np.arange(rows) % 2
    chunks = [Rows(split, names, pixels, label) for split in ("train", "validation", "test")]
    return write_dataset(Source(description, chunks), Folder.at(folder))
