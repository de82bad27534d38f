"""The defaults that several commands share. This imports nothing, so that `--help` is quick."""

AUTO = "auto"
SEED = 0
SPLIT = "test"

K = 8
AUDIT_K = 16
PATCH_PX = 256
STRATEGY = "diverse"

ARCH = "slim"
METHOD = "default"
BATCH = 8
DISTILL_STEPS = 1000
FINETUNE_STEPS = 300

THRESHOLD = 0.5
