"""The usual route, as one process: load with bitsandbytes, then save.

python benchmarks/stock.py MODEL OUT [nf4|fp4|int8]
"""

import sys

import torch
import transformers as tf


def quantize(model, out, kind="nf4"):
    config = tf.BitsAndBytesConfig(load_in_8bit=True)
    if kind != "int8":
        config = tf.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=kind,
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
    model_class = getattr(tf, tf.AutoConfig.from_pretrained(model).architectures[0])
    model_class.from_pretrained(
        model, quantization_config=config, device_map="cpu"
    ).save_pretrained(out)


if __name__ == "__main__":
    quantize(*sys.argv[1:])
