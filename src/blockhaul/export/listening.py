"""Where a server listens, and the interface that both servers have."""

from abc import ABC, abstractmethod


class Server(ABC):
    """Listens from the moment that it is made, and serves on threads of its own."""

    address: str
    """What a client connects to, with the port that was chosen if 0 was asked for."""

    @abstractmethod
    def close(self) -> None:
        """Stop listening, end every connection, and return once no request is at a disk."""
