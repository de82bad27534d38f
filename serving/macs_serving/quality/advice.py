"""Whether the last round helped, and whether to go on. Only merges and splits decide this.

Dice does not: it mostly measures how wide an annotator draws.
"""

from collections.abc import Sequence

from macs_serving.quality.errors import Errors
from macs_serving.quality.intervals import change

LIKELY = 0.6
"""An interval of this confidence that lies on one side of 0 leaves a chance of 1 in 5."""
LEAST_FOR_LIKELY = 3
"""Fewer patches say too little of how patches differ for a "probably"."""
WORTHWHILE = 0.05
"""A fall in `vi_segments`. If two rounds together surely gained less, it is time to stop."""

ADVICE = {
    "helped": "This round helped. Another is likely to help too.",
    "probably helped": "This round probably helped. More audit patches would make that sure.",
    "harmed": "This round made more merges and splits. Check its labels in review.html.",
    "undone": "This round made more merges and splits, so the earlier weights were kept. "
    "Check its labels in review.html.",
    "probably harmed": "This round may have done harm. Check its labels in review.html.",
    "levelled": "The last two rounds gained little, so you can stop.",
    "unclear": "Whether this round helped cannot be told yet. More audit patches would tell.",
    "unmeasured": "Whether this round helped cannot be told yet. To measure it, label the "
    "patches of: macs-deploy score VOLUME --audit",
}


def verdict(rounds: Sequence[Errors]) -> str:
    """One of the keys of `ADVICE`, from the errors of each model in turn."""
    before, after = rounds[-2:]
    sure, likely = (change(before, after, "vi_segments", *level) for level in ((), (LIKELY,)))
    if sure.low > 0:
        return "harmed"
    if len(rounds) > 2 and change(rounds[-3], after, "vi_segments").low > -WORTHWHILE:
        return "levelled"
    if sure.high < 0:
        return "helped"
    if len(after.against_labels) < LEAST_FOR_LIKELY:
        return "unclear"
    if likely.high < 0:
        return "probably helped"
    return "probably harmed" if likely.low > 0 else "unclear"
