"""LoRA adapters that PEFT has made."""

from copy import deepcopy

import torch


@torch.no_grad()
def save_adapter(folder, base, spread=0.15, **settings):
    """Returns PEFT's merged model."""
    from peft import LoraConfig, get_peft_model  # A GPU machine may lack it.

    settings = {"r": 16, "lora_alpha": 12, "target_modules": "all-linear"} | settings
    model = get_peft_model(deepcopy(base), LoraConfig(**settings))
    generator = torch.Generator().manual_seed(sum(folder.name.encode()))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.normal_(0, spread, generator=generator)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.merge_and_unload()
