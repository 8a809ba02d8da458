"""What a real spoke tells its hub that it has. Storage that hangs holds up no other."""

import asyncio
import contextlib

import msgspec
from msgspec.structs import replace

from blockhaul import __version__, api
from blockhaul.api.sizes import source_sizes
from blockhaul.fleet import protocol
from blockhaul.fleet.protocol import Inventory
from blockhaul.fleet.spoke.discovery import Finding, find
from blockhaul.fleet.spoke.reports import message_of
from blockhaul.fleet.spoke.settings import Settings, SourceRule
from blockhaul.runtime.text import fitted_text, host_name
from blockhaul.runtime.threads import in_thread

_SECONDS_TO_LIST = 60
_SECONDS_TO_MEASURE = 10
_MEASURED = ("lvm:", "rbd:")
_MOST_PROBLEMS = 100
_MOST_SOURCE_BYTES = protocol.MOST_BODY_BYTES // 2


class Stocktaker:
    """`prefix` starts the name of each snapshot."""

    def __init__(self, settings: Settings, prefix: str) -> None:
        self._settings = settings
        self._prefix = prefix
        self._listings: dict[int, asyncio.Future[list[Finding]]] = {}
        self._sizes: dict[str, int] = {}
        self._measuring: asyncio.Future[None] | None = None

    async def take(self, session: str) -> Inventory:
        settings, known = self._settings, self._settings.repositories
        sources, problems = _sorted_out(await self._list_all())
        repositories = []
        for name in known:
            try:
                repositories.append(protocol.Repository(name, await in_thread(known[name].address)))
            except api.BlockhaulError as error:
                problems.insert(0, f"repositories.{name}: {error}")
        allowed = {kind for each in known.values() for kind in each.allow}
        allowed -= set() if settings.targets else {"restore"}
        return Inventory(
            session,
            version=__version__,
            host=host_name(),
            labels=settings.file.labels,
            slots=settings.file.jobs,
            sources=await self._with_sizes(sources),
            repositories=tuple(repositories),
            kinds=tuple(kind for kind in protocol.KINDS if kind in allowed),
            targets=tuple(fitted_text(each.pattern.text, 1024) for each in settings.targets),
            commands=tuple(settings.commands),
            problems=tuple(map(fitted_text, problems[:_MOST_PROBLEMS])),
        )

    async def _with_sizes(self, sources: list[protocol.Source]) -> tuple[protocol.Source, ...]:
        """In a large pool, those that take too long go into the next inventory."""
        if self._measuring is None or self._measuring.done():
            wanted = [each.source for each in sources if each.source.startswith(_MEASURED)]
            self._sizes = {each: self._sizes[each] for each in wanted if each in self._sizes}
            self._measuring = in_thread(lambda: self._measure(wanted))
        await asyncio.wait([self._measuring], timeout=_SECONDS_TO_MEASURE)
        return tuple(replace(it, size=self._sizes.get(it.source, it.size)) for it in sources)

    def _measure(self, locators: list[str]) -> None:
        for kind in _MEASURED:
            with contextlib.suppress(api.BlockhaulError):  # a listing or a backup will say why
                for locator, size in source_sizes(it for it in locators if it.startswith(kind)):
                    self._sizes[locator] = size

    async def _list_all(self) -> list[Finding]:
        """Storage that does not answer gets no second thread."""
        rules = dict(enumerate(self._settings.sources))
        for number in rules.keys() - self._listings.keys():
            self._listings[number] = self._list(rules[number])
        if rules:
            await asyncio.wait(self._listings.values(), timeout=_SECONDS_TO_LIST)
        found: list[Finding] = []
        for number, rule in rules.items():
            if not self._listings[number].done():
                found.append(f"cannot list {rule.pattern.text}: its storage does not answer")
            elif error := (listing := self._listings.pop(number)).exception():
                found.append(f"cannot list {rule.pattern.text}: {message_of(error)}")
            else:
                found += listing.result()
        return found

    def _list(self, rule: SourceRule) -> asyncio.Future[list[Finding]]:
        return in_thread(lambda: list(find(rule, self._prefix)))


def _sorted_out(findings: list[Finding]) -> tuple[list[protocol.Source], list[str]]:
    """The first rule that offers a source has it."""
    problems = [each for each in findings if isinstance(each, str)]
    sources: dict[str, protocol.Source] = {}
    owners: dict[str, str] = {}
    size = 0
    for each in findings:
        if isinstance(each, str) or each.source in sources:
            continue
        size += len(msgspec.json.encode(each))
        if len(sources) == protocol.MOST_SOURCES or size > _MOST_SOURCE_BYTES:
            problems.insert(0, f"only {len(sources):,} sources are offered; add another spoke")
            break
        if (owner := owners.setdefault(each.name, each.source)) == each.source:
            sources[each.source] = each
        else:
            problems.append(f"{each.source} is not offered: {owner} has its name; give it another")
    return list(sources.values()), problems
