"""Runs one of Cinder's programs in Cinder's environment: cinder_launch.py PROGRAM ARGUMENT…

These are replaced, so that nothing but the rig is touched: the look at this machine's routes, the
questions to its storage daemons, its keyrings in /etc/ceph, and NFS mounts. A share is a directory.
"""

import importlib
import os
import sys
import warnings

warnings.simplefilter("ignore")
sys.path.append(os.environ["CEPH_BINDINGS"])
program = sys.argv.pop(1)
if program in ("api", "scheduler", "volume", "backup"):
    from cinder import monkey_patch

    monkey_patch.patch()

from oslo_utils import netutils  # noqa: E402

netutils.get_my_ipv4 = lambda: "127.0.0.1"

from os_brick.initiator import connector  # noqa: E402
from os_brick.initiator.connectors.rbd import RBDConnector  # noqa: E402
from os_brick.remotefs.remotefs import RemoteFsClient  # noqa: E402

connector.get_connector_properties = lambda *_, **__: {"host": "rig", "ip": "127.0.0.1"}
RBDConnector._check_or_get_keyring_contents = staticmethod(lambda *_: "")  # CEPH_ARGS names one
RemoteFsClient.mount = lambda self, share, flags=None: os.makedirs(
    self.get_mount_point(share), exist_ok=True
)

module = importlib.import_module(program if "." in program else f"cinder.cmd.{program}")
if program == "volume":
    module.objects.register_all()
    from cinder.volume.drivers.nfs import NfsDriver

    def set_up_without_mount_nfs(self, context):
        super(NfsDriver, self).do_setup(context)
        self.set_nas_security_options(True)

    NfsDriver.do_setup = set_up_without_mount_nfs
if program == "backup" and os.environ["IS_OLD_DRIVER"] == "True":
    module.objects.register_all()
    from cinder.backup.manager import BackupManager

    def set_up_at_once(self, context):  # or the scheduler hears of it only a minute later
        self.service(context=context).check_for_setup_error()
        self.is_initialized = True

    BackupManager.setup_backup_backend = set_up_at_once
sys.exit(module.main())
