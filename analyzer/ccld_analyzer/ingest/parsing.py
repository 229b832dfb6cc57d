"""Counts a batch's fields before protobuf parses it, because two bytes on the wire can take 250 in memory."""

from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from ccld_proto.v1 import telemetry_pb2 as wire

from .limits import MAX_FIELDS_IN_BATCH, BadBatch

# A batch up to this size can do no harm, so its fields are not counted. Most batches are smaller.
_UNWEIGHED_BYTES = 64 << 10
# Each of these counts as several fields, because it takes that much longer to apply.
_WEIGHTS = {
    **dict.fromkeys(("Batch.ranks", "Batch.examinations", "Batch.surveys", "Batch.calls", "Batch.latecomers"), 32),
    **dict.fromkeys(("RankUpdate.memberships", "RankUpdate.flows"), 16),
    **dict.fromkeys(("Batch.starters", "Batch.unwatched"), 32),
    "RankUpdate.forgotten": 2,
}
# This many bytes of a packed list of numbers count as one field.
_PACKED_BYTES = 8
# A flat message up to this size counts as one field, and is not opened. Most of a large batch is such messages.
_FLAT_BYTES = 96
_VARINT, _LENGTH, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types


class _Field(NamedTuple):
    weight: int = 1
    packed: bool = False
    inner: "dict[int, _Field] | None" = None  # a message's fields, by number
    flat: bool = False  # the field is a message that holds no list and no message


def _describe(message: Any) -> dict[int, _Field]:
    fields = {}
    for field in message.fields:
        weight = _WEIGHTS.get(f"{message.name}.{field.name}", 1)
        if field.message_type:
            inner = _describe(field.message_type)
            has_list = any(one.default_value == [] or one.message_type for one in field.message_type.fields)
            fields[field.number] = _Field(weight, inner=inner, flat=not has_list)
        else:
            fields[field.number] = _Field(weight, packed=field.type not in (field.TYPE_STRING, field.TYPE_BYTES))
    return fields


_BATCH, _UNKNOWN = _describe(wire.Batch.DESCRIPTOR), _Field()


def parse_batch(data: bytes) -> wire.Batch:
    """Parse a batch. Raise BadBatch if it has too many fields, and DecodeError if it is not a batch."""
    if len(data) > _UNWEIGHED_BYTES:
        try:
            _weigh(data, 0, len(data), _BATCH, MAX_FIELDS_IN_BATCH)
        except LookupError as error:  # the data is truncated, or has a wire type that proto3 does not use
            raise DecodeError from error
    return wire.Batch.FromString(data)


def _weigh(data: bytes, at: int, end: int, fields: dict[int, _Field], room: int) -> int:
    """Count the fields of the message in `data[at:end]` against the budget `room`, and return what remains."""
    while at < end:
        tag, at = _varint(data, at)
        weight, packed, inner, flat = fields.get(tag >> 3, _UNKNOWN)
        room -= weight
        if tag & 7 == _LENGTH:
            length, at = _varint(data, at)
            if packed:
                room -= weight * length // _PACKED_BYTES
            elif inner and length > (_FLAT_BYTES if flat else 0):
                room = _weigh(data, at, at + length, inner, room)
            at += length
        elif tag & 7 == _VARINT:
            _, at = _varint(data, at)
        else:
            at += _FIXED_BYTES[tag & 7]
        if room < 0:
            raise BadBatch(f"the batch is too large: it has over {MAX_FIELDS_IN_BATCH} fields")
    return room


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the variable-length integer at offset `at`, and the offset after it."""
    if (value := data[at]) < 0x80:
        return value, at + 1
    value &= 0x7F
    for place in range(1, 10):
        value |= ((byte := data[at + place]) & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    raise DecodeError
