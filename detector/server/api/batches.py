"""Decodes a batch, over HTTP or the bus."""

import msgspec
from starlette.exceptions import HTTPException

from stallwatch.protocol.batch import BATCH_VERSION, Batch

from .bodies import MALFORMED


class _BatchHeader(msgspec.Struct):
    version: int


_DECODERS = {
    as_json: (codec.Decoder(_BatchHeader).decode, codec.Decoder(Batch).decode)
    for as_json, codec in ((False, msgspec.msgpack), (True, msgspec.json))
}


def decoded_batch(body: bytes, as_json: bool) -> Batch:
    """Return the batch. Raises HTTPException if it is malformed, or of another version."""
    decode_version, decode = _DECODERS[as_json]
    try:
        try:
            batch: Batch = decode(body)
        except msgspec.ValidationError:
            _check_version(decode_version(body).version)  # another version may have other fields
            raise
    except MALFORMED as error:
        expected = "JSON" if as_json else "MessagePack"
        raise HTTPException(400, f"malformed batch ({expected} is expected): {error}"[:500]) from None
    _check_version(batch.version)
    return batch


def _check_version(version: int) -> None:
    if version != BATCH_VERSION:
        problem = f"batch version {version} is unknown: this detector reads version {BATCH_VERSION}"
        raise HTTPException(422, f"{problem}; run the same release of Stallwatch on the exporter and the detector")
