"""libvirt domains as sources: all disks at one instant, with what is needed to define the VM."""
