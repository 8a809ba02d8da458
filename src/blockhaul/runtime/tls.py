"""TLS for the services, and for their clients. Each refusal names the file."""

import ssl

from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.text import path_text
from blockhaul.runtime.watched import File, Watched, WillRead


def watched_certificate(certificate: File, key: File) -> Watched[ssl.SSLContext]:
    """A server's context. A refresh makes a new one, since a load that fails spoils its own."""

    def load(will_read: WillRead) -> ssl.SSLContext:
        for path in certificate, key:
            will_read(path)
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            for path in certificate, key:
                open(path, "rb").close()  # OpenSSL would not say which
            context.load_cert_chain(certificate, key, password="")  # never prompts
        except ssl.SSLError:
            raise UsageError(
                f"cannot load {path_text(certificate)} and {path_text(key)}: they are not a "
                "pair; give a certificate and its key as PEM files, with no password"
            ) from None
        except OSError as error:
            raise UsageError(
                f"cannot read {path_text(path)}: {error.strerror}; check the path"
            ) from None
        return context

    return Watched("the certificate", load)


def trusting(ca_file: File | None) -> ssl.SSLContext:
    """A client's context. With a file, no other authority is trusted."""
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        cause = "it is not PEM" if isinstance(error, ssl.SSLError) else error.strerror
        raise UsageError(
            f"cannot use the CA file {path_text(ca_file or '')}: {cause}; "
            "give a PEM file of the authority that signed the server's certificate"
        ) from None
