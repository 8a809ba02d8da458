"""The back end for `ebs:` locators."""

from blockhaul.volumes.backend import Backend
from blockhaul.volumes.ebs.source import EbsSource
from blockhaul.volumes.ebs.target import open_target

BACKEND = Backend(source=EbsSource, target=open_target, can_read_target=False)
