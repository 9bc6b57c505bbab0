"""Protobuf messages over the pipes between the agent and its worker."""

import struct

from google.protobuf.message import Message

from neurofed_common.v1.node_pb2 import AttendResponse, DeliverRequest, Heartbeat

HEADER = struct.Struct("<BI")  # the kind of message, and its length
KINDS: tuple[type[Message], ...] = (AttendResponse, Heartbeat, DeliverRequest)


def frame(message: Message) -> bytes:
    body = message.SerializeToString()
    return HEADER.pack(KINDS.index(type(message)), len(body)) + body
