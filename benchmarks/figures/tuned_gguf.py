"""auto-round's tuned GGUF, as one process.

python tuned_gguf.py MODEL TYPE TEXT WINDOWS OUT

It takes its usual 200 steps for each block, on batches that a CPU can afford.
"""

import sys
import tempfile
from pathlib import Path

import transformers as tf
from auto_round import AutoRound

WINDOW, BATCH, STEPS = 512, 4, 200


def tune(model, kind, text, count, out):
    tokenizer = tf.AutoTokenizer.from_pretrained(model)
    ids = tokenizer(Path(text).read_text("utf-8"), return_tensors="pt", verbose=False).input_ids
    windows = list(ids.split(WINDOW, 1))[: int(count)]
    options = {"nsamples": len(windows), "seqlen": WINDOW, "batch_size": BATCH, "iters": STEPS}
    with tempfile.TemporaryDirectory() as copy:
        # Its converter stops at the attention masks that old checkpoints store.
        tf.AutoModelForCausalLM.from_pretrained(model).save_pretrained(copy)
        tokenizer.save_pretrained(copy)
        tuner = AutoRound(copy, scheme=f"GGUF:{kind.upper()}", dataset=windows, **options)
        tuner.quantize_and_save(out, format=f"gguf:{kind}")


if __name__ == "__main__":
    tune(*sys.argv[1:])
