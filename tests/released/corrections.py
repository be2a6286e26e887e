"""Recorded values that were wrong, and that a later release has corrected.

The records are never rewritten. Each entry here is a pair of regular expressions: one finds cases,
as in "format-2/models/fitted", and the other finds the keys that are no longer compared, as in
"/next epoch/loss/0". A comment gives the reason, and the changelog lists the change.
"""

CORRECTED: list[tuple[str, str]] = [
    # The bias of an exponential weight average is corrected. An older backup goes on as it began.
    (r"/(runs/stateful callbacks|objects/callback WeightAveraging)$", r"/val_\w+/|^/weights/"),
    # A new tabular fit trains another model, with trees and with other rules beyond the range.
    (r"/tabular ", r"^/fitted again/"),
]
