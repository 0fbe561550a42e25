"""Every number by which `Recover` judges a run. Those without a unit count updates."""

# A loss is high if it exceeds the usual one by all three margins. That only raises a question.

#: The usual loss is the median of so many latest ones.
RECENT = 64
#: No finite loss is high before there are so many. Their median is the run's first loss.
FIRST = 8
#: A margin, as a share of what the loss has fallen since the first.
SHARE_OF_FALL = 1 / 2
#: A margin, in interquartile ranges of the latest losses.
SPREADS = 3
#: A margin, as a share of the usual loss.
SHARE_OF_USUAL = 1 / 20

# Older weights answer the question.

#: They are asked once so many losses in a row have been high.
HIGH_BEFORE_ASKING = 2
#: They blame the weights if their own loss shows less than this share of the rise.
SHARE_OF_RISE = 1 / 4
#: The run has diverged once they have done so for so many updates in a row. Damage that training
#: mends sooner is not worth a roll-back.
CONFIRMATIONS = 14
#: The same for updates that are not finite. Those are skipped, so nothing can mend the weights.
CONFIRMATIONS_OF_NAN = 6
#: Damaged weights may get a batch right by chance. One such lapse does not clear them, and neither
#: does one more for each so many confirmations.
CONFIRMATIONS_A_LAPSE = 5
#: After they have blamed the data, they are not asked for so long.
PAUSE = 4
#: A loss that has been high for so many iterations without a confirmation is the usual one.
LONGEST_RISE = 48
#: They are copied anew after this share of the iterations so far, within the two bounds.
COPY_SHARE, SHORTEST_COPY_PERIOD, LONGEST_COPY_PERIOD = 1 / 16, 16, 128

# Rolling back.

#: The updates that did the damage looked fine, so a roll-back also leaves out so many before it.
MARGIN = 10
#: A trouble that begins so soon after a roll-back is the same one again.
SOON = 64
#: The most iterations that a roll-back undoes. An older state counts as healthy.
REACH = 512
#: The iterations that a budget is for.
WINDOW = 1000

# Single updates and batches.

#: With ``spikes=True``, a spike is so many times the upper quartile of the `RECENT` updates.
SPIKE_FACTOR = 10
#: An evaluation may lose this share of its batches. Beyond it, its score could not be compared.
SHARE_OF_EVALUATION = 0.1
