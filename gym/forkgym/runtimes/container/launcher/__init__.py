"""Holds the code that makes containers, and runs as the first process of each.

    service -- zygote -- init of a container -- its shell and commands

The zygote and the inits share one user namespace, in which they may mount and own every layer. A
container's commands run in a further user namespace, so they have no power over their mounts or
their init.

We make the system calls ourselves. bubblewrap cannot start a second command in a running sandbox,
or mount an overlay as `volatile`, without which each stop syncs the whole disk. crun and runc need
cgroups that a cluster's user rarely has. Forking a warm process is also cheaper than starting any
of them, and needs nothing installed or compiled.

This package is imported by its own name, with only the standard library, so that the zygote stays
small. Nothing may be imported late, since an init's root folder belongs to the policy.
"""
