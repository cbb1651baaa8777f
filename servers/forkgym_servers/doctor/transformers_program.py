"""Recomputes the logprobs of a sequence's last tokens with stock transformers, and prints them."""

import json
import sys


def main(folder: str, dtype: str, token_ids: list[int], count: int, temperature: float) -> None:
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if getattr(config, "quantization_config", None):
        sys.exit("Its weights are quantized.")
    has_vision = hasattr(config, "vision_config")
    kind = "AutoModelForImageTextToText" if has_vision else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_pretrained(
        folder, dtype=dtype, trust_remote_code=False
    )
    with torch.inference_mode():
        logits = model(input_ids=torch.tensor([token_ids])).logits[0, -count - 1 : -1]
    rows = (logits.float() / temperature).log_softmax(-1)
    logprobs = [float(row[token]) for row, token in zip(rows, token_ids[-count:], strict=True)]
    print(f"\nLOGPROBS {json.dumps(logprobs)}")


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
