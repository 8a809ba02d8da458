"""Agreeing with a server on TLS, an export, its block sizes and its metadata contexts."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from blockhaul.volumes.nbd.stream import Stream
from blockhaul.wire import nbd
from blockhaul.wire.nbd import HandshakeFlag, Info, Option, ProtocolError, Reply

if TYPE_CHECKING:
    import ssl

_MOST_REPLIES = 1024
_NEXT_STEPS: dict[int, str] = {
    Reply.TLS_REQUIRED: "it requires TLS, so use nbds:// or nbds+unix://",
    Reply.UNKNOWN_EXPORT: "check the export's name, which `nbdinfo --list` shows",
}


class Tls(NamedTuple):
    context: "ssl.SSLContext"
    hostname: str


@dataclass(frozen=True)
class Export:
    size: int
    flags: int
    sizes: nbd.BlockSizes
    structured: bool
    contexts: Mapping[str, int]
    """Those that were granted, with their ids."""


class RefusedError(Exception):
    """The server said no to an option."""

    def __init__(self, kind: int, words: str) -> None:
        self.kind = kind
        step = _NEXT_STEPS.get(kind, "see its log")
        super().__init__(f"{words or f'error {kind & 0xFFFF}'}; {step}")


def negotiate(stream: Stream, name: str, contexts: Sequence[str], tls: Tls | None) -> Export:
    flags = nbd.Greeting.decode(stream.take(nbd.GREETING_SIZE)).flags
    flags &= HandshakeFlag.FIXED_NEWSTYLE | HandshakeFlag.NO_ZEROES
    stream.send(flags.to_bytes(4))
    if not flags & HandshakeFlag.FIXED_NEWSTYLE:  # such a server hangs up on any other option
        if tls:
            raise ProtocolError("is too old for TLS")
        return Export(*_choose_by_name(stream, name, flags), nbd.BlockSizes(), False, {})
    try:
        if tls:
            _start_tls(stream, tls)
        structured = _try(stream, Option.STRUCTURED_REPLY, b"") is not None
        granted = _set_contexts(stream, name, contexts) if structured else {}
        return Export(*_go(stream, name, flags), structured, granted)
    except RefusedError:
        with contextlib.suppress(OSError):
            _send(stream, Option.ABORT, b"")
        raise


def _start_tls(stream: Stream, tls: Tls) -> None:
    try:
        _ask(stream, Option.STARTTLS, b"")
    except RefusedError as error:
        error.args = ("it offers no TLS; turn that on there, or use nbd:// or nbd+unix://",)
        raise
    stream.start_tls(*tls)


def _set_contexts(stream: Stream, name: str, wanted: Sequence[str]) -> dict[str, int]:
    replies = _try(stream, Option.SET_META_CONTEXT, nbd.encode_context_query(name, wanted)) or []
    contexts = [nbd.Context.decode(body) for kind, body in replies if kind == Reply.META_CONTEXT]
    granted = {context.name: context.id for context in contexts}
    if len(set(granted.values())) < len(contexts):
        raise ProtocolError("gave two contexts one id, or one context two")
    return granted


def _go(stream: Stream, name: str, flags: int) -> tuple[int, int, nbd.BlockSizes]:
    try:
        replies = _ask(stream, Option.GO, nbd.encode_go(name, [Info.BLOCK_SIZE]))
    except RefusedError as error:
        if error.kind != Reply.UNSUPPORTED:
            raise
        return *_choose_by_name(stream, name, flags), nbd.BlockSizes()
    infos = {int.from_bytes(body[:2]): body[2:] for kind, body in replies if kind == Reply.INFO}
    if Info.EXPORT not in infos:
        raise ProtocolError("did not state the export's size")
    stated = infos.get(Info.BLOCK_SIZE)
    sizes = nbd.BlockSizes() if stated is None else nbd.BlockSizes.decode(stated)
    return *nbd.ExportInfo.decode(infos[Info.EXPORT]), sizes


def _choose_by_name(stream: Stream, name: str, flags: int) -> nbd.ExportInfo:
    _send(stream, Option.EXPORT_NAME, name.encode())
    return nbd.ExportInfo.decode(stream.take(10 if flags & HandshakeFlag.NO_ZEROES else 134)[:10])


def _send(stream: Stream, option: Option, data: bytes) -> None:
    stream.send(nbd.OptionHeader(option, len(data)).encode() + data)


def _try(stream: Stream, option: Option, data: bytes) -> list[tuple[int, bytearray]] | None:
    try:
        return _ask(stream, option, data)
    except RefusedError as error:
        if error.kind == Reply.TLS_REQUIRED:  # some servers hang up after saying so
            raise
        return None


def _ask(stream: Stream, option: Option, data: bytes) -> list[tuple[int, bytearray]]:
    _send(stream, option, data)
    replies: list[tuple[int, bytearray]] = []
    while len(replies) < _MOST_REPLIES:
        reply = nbd.OptionReply.decode(stream.take(nbd.OPTION_REPLY_SIZE))
        if reply.option != option:
            raise ProtocolError("answered an option that was not sent")
        body = stream.take(reply.length)
        if reply.is_error:
            raise RefusedError(reply.kind, nbd.readable(body))
        if reply.kind == Reply.ACK:
            return replies
        replies.append((reply.kind, body))
    raise ProtocolError(f"sent over {_MOST_REPLIES} replies to one option")
