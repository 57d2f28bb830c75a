"""A rejection note: IHE's way (Imaging Object Change Management) to have a PACS hide what it was sent."""

from collections.abc import Sequence

from highdicom import ko
from pydicom import Dataset, uid
from pydicom.sr.coding import Code

from bt_runtime.reports.heading import Edition, as_subject, item

_SERIES_NUMBER = 9700  # and the revision
_FOR_SAFETY = Code("113037", "DCM", "Rejected for Patient Safety Reasons")
_WHY = "These results come from images that have since arrived as another patient's or study's. Delete them."


def rejection_note(references: Sequence[dict[str, str]], edition: Edition) -> Dataset:
    """For objects that were sent to the edition's study."""
    rejected = [item(**reference) for reference in references]
    for one in rejected:
        if one.SOPClassUID != uid.ComprehensiveSRStorage:
            one.Rows = one.Columns = None  # by which highdicom tells an image
    as_subject(rejected[0])
    note = ko.KeyObjectSelectionDocument(
        rejected,
        ko.KeyObjectSelection(_FOR_SAFETY, rejected, description=_WHY),
        edition.uid("rejections"),
        _SERIES_NUMBER + edition.revision,
        edition.uid("rejection"),
        1,
        **edition.equipment("REJECT EARLIER RESULTS"),
    )
    return edition.stamp(note)
