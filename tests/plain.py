"""The plain computations that the fast paths are compared with: one unpadded row at a time."""

import torch
from peft import PeftModel
from transformers import AutoConfig

import tiny


def load(folder, adapter=None):
    config = AutoConfig.from_pretrained(folder)
    model, report = tiny.auto_class(config).from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model if adapter is None else PeftModel.from_pretrained(model, adapter)


def forward(model, prompt, response):
    """The logits and the last hidden states from which each response token is predicted."""

    def batch(ids):
        return torch.tensor([ids], device=model.device)

    is_seq2seq = model.config.is_encoder_decoder
    ids = batch(prompt if is_seq2seq else prompt + response[:-1])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if is_seq2seq:
        inputs["decoder_input_ids"] = batch([model.config.decoder_start_token_id, *response[:-1]])
    output = model(**inputs, output_hidden_states=True, use_cache=False)
    hidden = (output.decoder_hidden_states if is_seq2seq else output.hidden_states)[-1]
    return output.logits[0, -len(response) :], hidden[0, -len(response) :]


def chosen(logprobs, response):
    return logprobs[range(len(response)), response]


@torch.no_grad()
def logprobs(model, sequences, temperature=1.0):
    """Of all response tokens, in the order in which the mask selects them."""
    rows = [
        chosen((forward(model, prompt, response)[0] / temperature).log_softmax(-1), response)
        for prompt, response in zip(sequences.prompts, sequences.responses, strict=True)
    ]
    return torch.cat(rows).to(sequences.mask.device)
