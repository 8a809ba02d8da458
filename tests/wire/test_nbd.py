"""The codec against bytes spelled out from the specification."""

import pytest

from blockhaul.wire import nbd
from blockhaul.wire.nbd import Chunk, ChunkType, Command, ProtocolError, SimpleReply, Status
from blockhaul.wire.nbd_replies import Exchange, Replies

MESSAGES = [
    (nbd.Greeting(3), "4e42444d41474943 49484156454f5054 0003"),
    (nbd.OptionHeader(7, 6), "49484156454f5054 00000007 00000006"),
    (nbd.OptionReply(7, 3, 12), "0003e889045565a9 00000007 00000003 0000000c"),
    (nbd.Context(1, "a:b"), "00000001 613a62"),
    (nbd.ExportInfo(1 << 40, 3), "0000010000000000 0003"),
    (nbd.BlockSizes(512, 4096, 1 << 25), "00000200 00001000 02000000"),
    (nbd.Request(1, 6, 2, 3, 4), "25609513 0001 0006 0000000000000002 0000000000000003 00000004"),
    (SimpleReply(5, 9), "67446698 00000005 0000000000000009"),
    (Chunk(True, 2, 9, 12), "668e33ef 0001 0002 0000000000000009 0000000c"),
    (nbd.Failure(28, "no"), "0000001c 0002 6e6f"),
    (Status(1, [(512, 3), (1, 0)]), "00000001 00000200 00000003 00000001 00000000"),
]


@pytest.mark.parametrize(("message", "spelled"), MESSAGES, ids=lambda each: type(each).__name__)
def test_a_message_has_the_bytes_of_the_specification(message, spelled):
    assert message.encode() == bytes.fromhex(spelled)
    assert type(message).decode(bytes.fromhex(spelled)) == message


@pytest.mark.parametrize("sizes", [(0, 1, 1), (3, 4, 8), (1 << 17,) * 3, (512, 512, 511)])
def test_impossible_block_sizes_are_refused(sizes):
    with pytest.raises(ProtocolError, match="block sizes"):
        nbd.BlockSizes.decode(nbd.BlockSizes(*sizes).encode())


def test_a_peers_words_cannot_drive_the_terminal():
    assert nbd.Failure.decode(nbd.Failure(5, "a\x1b[2J\nb").encode()).message == "a [2J b"


def chunk(kind, payload=b"", *, done=False, cookie=1):
    return Chunk(done, kind, cookie, len(payload)).encode() + payload


def data(offset, content, **options):
    return chunk(ChunkType.DATA, offset.to_bytes(8) + content, **options)


def hole(offset, length, **options):
    return chunk(ChunkType.HOLE, offset.to_bytes(8) + length.to_bytes(4), **options)


def status(context, *runs, **options):
    return chunk(ChunkType.BLOCK_STATUS, Status(context, runs).encode(), **options)


END = chunk(ChunkType.NONE, done=True)


def reading(offset=100):
    return Exchange(Command.READ, offset, 4, memoryview(bytearray(b"????")))


def answer(exchanges, stream, *, structured=True):
    """The exchanges, in the order in which they end."""
    replies, ended = Replies(structured=structured, contexts=[1, 2]), []
    for exchange in exchanges:
        replies.request(exchange)
    while len(ended) < len(exchanges):
        reply = replies.next_reply()
        try:
            while True:
                view = next(reply)
                assert len(stream) >= len(view), "it waits for bytes that will not come"
                view[:], stream = stream[: len(view)], stream[len(view) :]
        except StopIteration as end:
            ended.append(end.value)
    assert not stream
    return ended


def test_chunks_of_several_replies_may_come_in_any_order():
    first, second = reading(), reading(200)
    stream = data(102, b"cd") + data(200, b"wxyz", cookie=2, done=True) + hole(100, 2) + END
    assert answer([first, second], stream) == [second, first]
    assert (first.buffer, second.buffer) == (b"\0\0cd", b"wxyz")


def test_a_simple_reply_carries_data_unless_it_is_an_error():
    first, second = reading(), reading()
    stream = SimpleReply(5, 1).encode() + SimpleReply(0, 2).encode() + b"abcd"
    answer([first, second], stream, structured=False)
    assert (first.failure.error, second.failure, second.buffer) == (5, None, b"abcd")


@pytest.mark.parametrize("kind", [ChunkType.ERROR, ChunkType.ERROR + 1, 0xFFFF])
def test_any_kind_of_error_fails_a_read_whatever_data_comes_with_it(kind):
    failure = nbd.Failure(5, "bad sector")
    stream = chunk(kind, failure.encode() + bytes(8)) + data(100, b"abcd", done=True)
    assert answer([reading()], stream)[0].failure == failure


@pytest.mark.parametrize(
    ("stream", "complaint"),
    [
        (END, "gap"),
        (data(100, b"abc") + END, "gap"),
        (data(101, b"bcd") + END, "gap"),
        (data(100, b"ab") + data(100, b"ab") + END, "overlap"),
        (data(100, b"abcd") + hole(103, 1) + END, "overlap"),
        (data(99, b"abcd"), "outside"),
        (data(100, b"abcde"), "outside"),
        (hole(100, 1 << 31), "outside"),
        (hole(100, 0), "outside"),
        (data(100, b""), "out of place"),
        (chunk(ChunkType.NONE), "out of place"),
        (chunk(77, b"x"), "out of place"),
        (status(1, (4, 0)), "out of place"),
        (data(100, b"abcd", cookie=2), "not made"),
        (SimpleReply(0, 1).encode() + b"abcd", "simple reply"),
        (data(100, b"ab") + SimpleReply(5, 1).encode(), "simple reply"),
        (chunk(ChunkType.ERROR, nbd.Failure(0).encode()), "malformed error"),
        (Chunk(True, ChunkType.ERROR, 1, 1 << 31).encode(), "chunk of 2147483648 bytes"),
        (bytes(16), "magic"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_wrong_reply_to_a_read_is_refused(stream, complaint):
    with pytest.raises(ProtocolError, match=complaint):
        answer([reading()], stream)


@pytest.mark.parametrize(
    ("stream", "complaint"),
    [
        (status(1, (4, 0), done=True), "left a context out"),
        (status(3, (4, 0)), "wrong context"),
        (status(1, (4, 0)) * 2, "wrong context"),
        (status(1), "wrong length"),
        (status(1, (0, 0)), "empty extent"),
        (SimpleReply(0, 1).encode(), "simple reply"),
        (Chunk(True, ChunkType.BLOCK_STATUS, 1, 1 << 31).encode(), "chunk of"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_wrong_block_status_is_refused(stream, complaint):
    with pytest.raises(ProtocolError, match=complaint):
        answer([Exchange(Command.BLOCK_STATUS, 0, 4)], stream)


def test_a_structured_reply_that_was_not_agreed_is_refused():
    with pytest.raises(ProtocolError, match="not agreed"):
        answer([reading()], data(100, b"abcd", done=True), structured=False)
