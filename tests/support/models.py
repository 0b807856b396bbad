"""Small transformers models, and transformers as the judge of a folder."""

import torch

TOKENS = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6]])
_SIZES = {
    "vocab_size": 24,
    "hidden_size": 32,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def small_model(model_type, **settings):
    """Random throughout, norms and biases too, and large enough for any slip to show."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **_SIZES | settings))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return model.eval()


def load_pretrained(folder):
    from transformers import AutoModelForCausalLM

    model, info = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values()), info
    return model


def logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(tokens).logits
