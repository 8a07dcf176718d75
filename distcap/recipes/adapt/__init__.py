"""`distcap adapt`: trains LoRA adapters so that a model with an SAE spliced in matches the model without."""
