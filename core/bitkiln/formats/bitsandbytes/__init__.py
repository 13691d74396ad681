"""nf4, fp4 and int8, as transformers saves them with bitsandbytes."""
