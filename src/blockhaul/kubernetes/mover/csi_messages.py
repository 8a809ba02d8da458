"""The messages of the Kubernetes SnapshotMetadata API. They are few, so no code is generated."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "snapshotmetadata.SnapshotMetadata"
FIXED_LENGTH, VARIABLE_LENGTH = 1, 2

_Field = descriptor_pb2.FieldDescriptorProto
_TEXT, _INT32, _INT64 = _Field.TYPE_STRING, _Field.TYPE_INT32, _Field.TYPE_INT64
_CALLER = {"security_token": _TEXT, "namespace": _TEXT}
_PAGING = {"starting_offset": _INT64, "max_results": _INT32}

# Fields are numbered from 1, in this order. Both calls have the same reply.
_MESSAGES = {
    "Allocated": {**_CALLER, "snapshot_name": _TEXT, **_PAGING},
    "Delta": {**_CALLER, "base_snapshot_id": _TEXT, "target_snapshot_name": _TEXT, **_PAGING},
    "Range": {"byte_offset": _INT64, "size_bytes": _INT64},
    "Reply": {
        "block_metadata_type": _INT32,
        "volume_capacity_bytes": _INT64,
        "block_metadata": _Field.TYPE_MESSAGE,
    },
}


def _classes(*names: str) -> list[Any]:
    file = descriptor_pb2.FileDescriptorProto(name="metadata.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (field_name, kind) in enumerate(fields.items(), 1):
            field = message.field.add(name=field_name, number=number, type=kind)
            if kind == _Field.TYPE_MESSAGE:
                field.type_name, field.label = ".Range", _Field.LABEL_REPEATED
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


AllocatedRequest, DeltaRequest, Reply = _classes("Allocated", "Delta", "Reply")
