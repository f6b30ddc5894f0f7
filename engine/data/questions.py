"""GRPO's rows. The token file has each one's prompt, and as its attachment what a reward function gets of the row."""

import json

from engine.data.packing import Group
from engine.data.prompts import Question
from engine.data.token_file import StoredExample


def stored_question(row: Group) -> Question | None:
    """None if the row was read for another objective."""
    if not isinstance(row, StoredExample) or not row.attachment:
        return None
    prompt, expected_ids, cells = json.loads(row.attachment)
    return Question(row.place, row.input_ids.tolist(), prompt, expected_ids, cells)
