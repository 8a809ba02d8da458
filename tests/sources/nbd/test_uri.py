import pytest

from blockhaul import UsageError, open_source
from blockhaul.runtime.text import host_name
from blockhaul.volumes.nbd.uri import parse_uri


@pytest.mark.parametrize(
    ("text", "address", "export"),
    [
        ("nbd://example.com/disk", ("example.com", 10809), "disk"),
        ("nbd://example.com", ("example.com", 10809), ""),
        ("nbd://example.com:1/", ("example.com", 1), ""),
        ("nbd://example.com//disk", ("example.com", 10809), "/disk"),
        ("nbds://[2001:db8::1]:2/hello%20w%C3%B6rld", ("2001:db8::1", 2), "hello wörld"),
        ("nbd+unix:///disk?socket=a+b%26c", "a+b&c", "disk"),
        ("nbd+unix:///?socket=%00/abstract", "\0/abstract", ""),
    ],
)
def test_a_uri_is_read_as_the_specification_says(text, address, export):
    uri = parse_uri(text)
    assert (uri.address, uri.export) == (address, export)
    assert parse_uri(uri.label).label == uri.label


@pytest.mark.parametrize(
    ("text", "identity"),
    [
        ("nbd://Example.com:10809/d%69sk?x-timeout=5&x-next-bitmap=b", "nbd://example.com/disk"),
        ("nbd://127.0.0.1:7/", "HOST:nbd://127.0.0.1:7"),
        ("nbds+unix:///d?tls-hostname=h&socket=/run//s", "HOST:nbds+unix:///d?socket=/run/s"),
    ],
)
def test_the_identity_names_the_export_from_any_host(text, identity):
    assert open_source(text).identity == identity.replace("HOST", host_name())


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("nbd://", "host"),
        ("nbd://a..b/", "host"),
        ("nbd://[::1/", "IPv6"),
        ("nbd://h:0/", "port"),
        ("nbd://h:65536/", "port"),
        ("nbd://h/a#b", "#"),
        ("nbd://h/%00", "NUL"),
        ("nbd://h/%ff", "utf-8"),
        ("nbd://h/" + "x" * 4097, "4096"),
        ("nbd://h/?socket=s", "not 'socket'"),
        ("nbd://h/?tls-certificates=d", "not 'tls-certificates'"),
        ("nbd://h/?x-timeout=0", "seconds"),
        ("nbd://h/?x-timeout=nan", "seconds"),
        ("nbd://h/?x-dirty-bitmap=a&x-dirty-bitmap=b", "one value"),
        ("nbd://h/?x-dirty-bitmap=a&x-next-bitmap=a", "new bitmap"),
        ("nbd+unix:///d", "needs a socket"),
        ("nbd+unix://h/?socket=s", "no host"),
        ("nbd+unix:///?socket=" + "s" * 108, "107 bytes"),
        ("nbds://user:hunter2@h/", "X.509"),
        ("nbds://h/?tls-type=psk", "X.509"),
        ("nbds://h/?tls-verify-peer=0", "cannot be turned off"),
    ],
    ids=lambda text: text[:40],
)
def test_a_wrong_uri_is_refused_at_once(text, complaint):
    with pytest.raises(UsageError, match=complaint) as refusal:
        open_source(text)
    assert "hunter2" not in str(refusal.value)
