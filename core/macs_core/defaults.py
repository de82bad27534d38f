"""The defaults that several commands share. This imports nothing, so that `--help` is quick."""

AUTO = "auto"
SEED = 0
SPLIT = "test"

K = 50
PATCH_PX = 256
STRATEGY = "diverse"

ARCH = "compact"
METHOD = "default"
BATCH = 8
DISTILL_STEPS = 2000
FINETUNE_STEPS = 700

THRESHOLD = 0.5
