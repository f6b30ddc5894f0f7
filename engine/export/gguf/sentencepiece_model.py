"""A tokenizer.model for a SentencePiece tokenizer that has lost it, as all do that transformers 5 has saved.

Only that file has the scores by which llama.cpp joins a word's parts. Without it, the converter gives every token the
same score, and a server splits words differently from training.
"""

import json
import re
from typing import Any

from sentencepiece import sentencepiece_model_pb2

_BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")


def sentencepiece_model(tokenizer: Any) -> bytes | None:
    """None for another kind of tokenizer."""
    bpe = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    if bpe["type"] != "BPE" or not bpe["byte_fallback"]:
        return None
    first_merges: dict[str, int] = {}
    for rank, parts in enumerate(bpe["merges"]):
        first_merges.setdefault("".join(parts), rank)

    model = sentencepiece_model_pb2.ModelProto(trainer_spec={"model_type": "BPE", "byte_fallback": True})
    for piece in sorted(bpe["vocab"], key=bpe["vocab"].get):
        score = -first_merges.get(piece, len(bpe["merges"]))
        model.pieces.add(piece=piece, score=score, type=_type_of(piece, tokenizer))
    return model.SerializeToString()


def _type_of(piece: str, tokenizer: Any) -> str:
    if piece == tokenizer.unk_token:
        return "UNKNOWN"
    return "BYTE" if _BYTE_PIECE.fullmatch(piece) else "NORMAL"
